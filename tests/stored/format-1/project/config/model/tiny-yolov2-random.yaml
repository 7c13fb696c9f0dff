# Seeded random weights: for timing, not for accuracy.
module:
  _target_: bitsweep.models.sources.architectures.tiny_yolov2
inputs:
  input: [1, 3, 416, 416]
pretrained: false
