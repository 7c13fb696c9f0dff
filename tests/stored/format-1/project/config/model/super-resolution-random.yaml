# Seeded random weights: for timing, not for accuracy.
module:
  _target_: bitsweep.models.sources.architectures.espcn
  scale: 3
inputs:
  input: [1, 1, 224, 224]
pretrained: false
