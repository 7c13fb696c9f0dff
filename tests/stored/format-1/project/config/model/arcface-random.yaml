# Seeded random weights: for timing, not for accuracy.
module:
  _target_: bitsweep.models.sources.architectures.iresnet
  # IResNet-18; [3, 4, 14, 3] is IResNet-50.
  depths: [2, 2, 2, 2]
inputs:
  input: [1, 3, 112, 112]
pretrained: false
