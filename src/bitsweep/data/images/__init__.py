"""Readers for the forms in which people keep images and their labels."""
