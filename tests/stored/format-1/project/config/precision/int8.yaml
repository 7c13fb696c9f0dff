# 8-bit integer weights and activations.
weights:
  bits: 8
  range: minmax
  # Keeps x86 without VNNI both exact and fast.
  pair_limit: true
activations:
  bits: 8
smoothing: 0.5
embeddings: true
