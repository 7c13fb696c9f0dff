"""Errors, files, logs and tables, which every package uses."""
