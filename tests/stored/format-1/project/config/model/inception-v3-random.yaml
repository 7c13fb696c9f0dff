# Seeded random weights: for timing, not for accuracy.
source: timm:inception_v3
pretrained: false
