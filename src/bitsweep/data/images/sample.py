"""The stand-in for ImageNet: seeded crops of the photographs that scikit-image bundles."""

import random
from importlib import metadata

from bitsweep.data.images.image_set import Entry, ImageSet

_PHOTOGRAPHS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"),
    *("camera.png", "coins.png", "hubble_deep_field.jpg"),
)
_CROPS = 256


def bundled_sample(seed: int = 0) -> ImageSet:
    """It has no labels, so it measures agreement and no top-1. Another seed gives other crops."""
    package = metadata.distribution("scikit-image")
    rng = random.Random(seed)
    entries = []
    for index in range(_CROPS):
        path = package.locate_file(f"skimage/data/{_PHOTOGRAPHS[index % len(_PHOTOGRAPHS)]}")
        size = rng.uniform(0.5, 1)
        left, top = rng.uniform(0, 1 - size), rng.uniform(0, 1 - size)
        entries.append(Entry(str(path), None, (left, top, left + size, top + size)))
    note = "no top-1 without labels: set IMAGENET_DIR or dataset.path to ImageNet validation images"
    return ImageSet("bundled sample", tuple(entries), (note,))
