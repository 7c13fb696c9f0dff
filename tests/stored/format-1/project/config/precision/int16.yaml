# 16-bit integer weights and activations.
weights:
  bits: 16
  range: minmax
activations:
  bits: 16
  range: minmax
