source: torchvision:r3d_18
