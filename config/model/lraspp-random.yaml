# Seeded random weights: for timing, not for accuracy.
source: torchvision:lraspp_mobilenet_v3_large
pretrained: false
