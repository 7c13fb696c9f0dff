# Seeded random weights: for timing, not for accuracy.
source: torchvision:squeezenet1_1
pretrained: false
