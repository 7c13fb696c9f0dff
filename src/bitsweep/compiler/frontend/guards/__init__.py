"""Keeps a library in bounds, whatever the values of its inputs."""
