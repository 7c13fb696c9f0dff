"""Composes the configuration, validates it, and resolves every name and path in it."""
