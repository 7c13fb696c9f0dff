"""A width for each layer, from measured sensitivity and a measured cost."""
