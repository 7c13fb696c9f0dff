# The models of docs/performance.md. Four have random weights, so few inputs are scored.
models:
  - resnet18
  - resnet50
  - mobilenetv2-random
  - efficientnet-b0-random
  - densenet121-random
  - inception-v3-random
passes: [O3]
baselines: [onnxruntime, openvino, torch]
dataset:
  limit: 32
calibration:
  count: 8
