# Seeded random weights: for timing, not for accuracy.
source: timm:mobilenetv2_100
pretrained: false
