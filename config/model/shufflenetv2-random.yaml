# Seeded random weights: for timing, not for accuracy.
source: torchvision:shufflenet_v2_x1_0
pretrained: false
