# Seeded random weights: for timing, not for accuracy.
source: timm:convnext_tiny
pretrained: false
