# w4g32a8 with 8-bit weights, which need no calibration.
weights:
  bits: 8
  group_size: 32
  range: minmax
activations:
  bits: 8
  group_size: 32
embeddings: true
