# 8-bit integer weights and activations.
weights:
  bits: 8
  range: minmax
  # Keeps x86 without VNNI both exact and fast.
  pair_limit: true
activations:
  bits: 8
  per_channel: true
smoothing: 0.5
float_below_db: 20
embeddings: true
attention: true
