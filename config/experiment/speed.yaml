# The models of docs/performance.md. Two have random weights, so few inputs are scored.
models:
  - resnet18
  - resnet50
  - mobilenetv2
  - efficientnet-b0
  - densenet121-random
  - inception-v3-random
passes: [O3]
baselines: [onnxruntime, openvino, torch]
dataset:
  limit: 32
calibration:
  count: 8
