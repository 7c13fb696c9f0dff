# Weights stored as e4m3 with a scale for each channel, and multiplied in float32.
weights:
  bits: 8
  format: float
