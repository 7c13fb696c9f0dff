# Imagenette at 320 pixels (fast.ai): 3,925 images of ten ImageNet classes, 0.3 GB.
path: null
url: https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz
checksum: md5:3df6f0d01a2c9592104656642f5e78a3
limit: null
seed: 0
