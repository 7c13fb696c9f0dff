# Seeded random weights: for timing, not for accuracy.
source: timm:mobilenetv3_large_100
pretrained: false
