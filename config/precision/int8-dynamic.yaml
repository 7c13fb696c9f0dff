# 8-bit weights. Each dense layer's input is rounded to 8 bits as the model runs, with a scale for
# each token, so no range is calibrated.
weights:
  bits: 8
  range: minmax
activations:
  bits: 8
  per_token: true
smoothing: 0.5
embeddings: true
