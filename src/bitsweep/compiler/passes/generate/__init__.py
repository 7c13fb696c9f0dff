"""Phases 3 and 4: their algorithms and tiles, and their code."""
