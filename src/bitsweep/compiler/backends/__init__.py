"""Kernel generators, one package for each kind of hardware, and what they share."""
