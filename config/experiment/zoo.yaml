# One model of each family, on few inputs: it shows what runs and how fast, not how accurately.
models:
  - resnet18
  - resnet50
  - mobilenetv2-random
  - squeezenet-random
  - densenet121-random
  - efficientnet-b0-random
  - inception-v3-random
  - vit-b16
  - tiny-yolov2-random
  - ssd-random
  - arcface-random
  - super-resolution-random
  - resnet18-3d-random
  - lstm-random
  - distilbert
  - gpt2
passes: [O3]
dataset:
  limit: 16
calibration:
  count: 8
