# One layer as a model, with seeded random weights.
source: layer
layer:
  # Channels, height and width.
  input: [512, 7, 7]
  outputs: 512
  kernel: [3, 3]
  padding: [1, 1]
  bias: true
  activation: relu
