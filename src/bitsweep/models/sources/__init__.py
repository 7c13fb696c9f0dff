"""Torch modules from libraries, from users and of our own."""
