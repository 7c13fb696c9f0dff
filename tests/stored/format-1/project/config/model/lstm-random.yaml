# Seeded random weights: for timing, not for accuracy.
module:
  _target_: bitsweep.models.sources.architectures.SequenceLstm
  inputs: 256
  hidden: 512
  layers: 2
inputs:
  # Batch, steps and features.
  input: [1, 32, 256]
pretrained: false
