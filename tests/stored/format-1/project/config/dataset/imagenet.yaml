# ImageNet validation images. Without a path, the bundled sample stands in.
path: ${oc.env:IMAGENET_DIR,null}
url: null
checksum: null
limit: null
seed: 0
