# Seeded random weights: for timing, not for accuracy.
source: timm:densenet121
pretrained: false
