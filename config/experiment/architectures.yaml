# Newer architectures than those of `speed`. Five have random weights, so few inputs are scored.
models:
  - mobilenetv3-large-random
  - convnext-tiny-random
  - swin-tiny-random
  - shufflenetv2-random
  - lraspp-random
  - detr-resnet50
  - bert-base
passes: [O3]
baselines: [onnxruntime, openvino]
dataset:
  limit: 8
calibration:
  count: 8
