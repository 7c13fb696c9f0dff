# Every axis at once: 2 x 3 x 4 x 4 combinations.
models: [resnet18, resnet50]
targets: [host, avx2, x86-64]
precisions: [fp32, fp16, int8, w4a8]
passes: [O1, O2, O3, tuned]
baselines: [onnxruntime]
dataset:
  limit: 1000
