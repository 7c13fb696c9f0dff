source: timm:resnet50.a1_in1k
