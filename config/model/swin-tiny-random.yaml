# Seeded random weights: for timing, not for accuracy.
source: timm:swin_tiny_patch4_window7_224
pretrained: false
