# Seeded random weights: for timing, not for accuracy.
source: torchvision:r3d_18
pretrained: false
