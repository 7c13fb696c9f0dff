"""Kernel generators for CPUs."""
