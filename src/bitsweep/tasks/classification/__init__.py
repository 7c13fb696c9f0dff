"""Classifiers of images, arrays and texts."""
