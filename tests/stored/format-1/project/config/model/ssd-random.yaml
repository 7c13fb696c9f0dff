# Seeded random weights: for timing, not for accuracy.
source: torchvision:ssd300_vgg16
pretrained: false
