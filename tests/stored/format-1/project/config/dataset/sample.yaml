# Crops of the photographs that scikit-image bundles, even where IMAGENET_DIR is set.
path: null
url: null
checksum: null
limit: null
seed: 0
