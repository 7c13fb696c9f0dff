source: torchvision:ssd300_vgg16
