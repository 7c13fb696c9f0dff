source: torchvision:squeezenet1_1
