# Weights stored in float16, and each layer's input rounded to it. The sums are float32.
weights:
  bits: 16
  format: float
activations:
  bits: 16
  format: float
