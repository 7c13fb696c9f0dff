source: hf:facebook/detr-resnet-50
