"""What a model computes on the calibration inputs, and how that is rounded."""
