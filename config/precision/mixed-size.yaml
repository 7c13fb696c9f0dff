# A width for each layer: the smallest size within the limit.
mixed:
  aim: size
  # The largest drop in top-1, in points.
  limit: 1
# The methods of every width. Each layer's bits come from mixed.widths.
weights:
  bits: 8
  rounding: gptq
activations:
  bits: 8
smoothing: 0.5
