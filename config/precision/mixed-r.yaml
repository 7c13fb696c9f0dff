# A width for each layer, down to 2 bits, and then reconstructed: the smallest size within the limit.
mixed:
  aim: size
  widths: [[8, 8], [4, 8], [4, 4], [3, 8], [2, 8], [2, 4], [2, 2]]
weights:
  bits: 8
  rounding: reconstructed
activations:
  bits: 8
  per_channel: true
smoothing: 0.5
