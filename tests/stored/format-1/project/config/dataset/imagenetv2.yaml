# ImageNetV2, matched frequency (Recht et al.): 10,000 images, 1.3 GB.
path: null
url: https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/d626240be2538720e83103a0e1178d24aca8b12c/imagenetv2-matched-frequency.tar.gz
checksum: sha256:f0c37fdf925916b19ea1323cd9a2208cdb6959ba2c32eef2a7fc393835c9ca7c
limit: null
seed: 0
