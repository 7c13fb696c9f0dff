"""The rivals that a sweep is timed against, each with its own quantizer and formats."""
