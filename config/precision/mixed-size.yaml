# A width for each layer: the smallest size within the limit.
mixed:
  aim: size
  # The largest loss, in the unit of the task's metric. Null is a point of a percentage.
  limit: null
# The methods of every width. Each layer's bits come from mixed.widths.
weights:
  bits: 8
  rounding: gptq
activations:
  bits: 8
  per_channel: true
smoothing: 0.5
