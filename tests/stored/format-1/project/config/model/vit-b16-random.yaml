# Seeded random weights: for timing, not for accuracy.
source: timm:vit_base_patch16_224
pretrained: false
