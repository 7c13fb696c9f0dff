# Seeded random weights: for timing, not for accuracy.
source: timm:efficientnet_b0
pretrained: false
