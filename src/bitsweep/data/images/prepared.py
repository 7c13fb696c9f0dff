"""A split's images, decoded and resized once for every step that reads them."""

from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path

import numpy as np

from bitsweep.data.images.decoding import load_pixels
from bitsweep.data.images.encode import ImageSamples
from bitsweep.data.images.image_set import Entry
from bitsweep.data.images.storage import read_bytes
from bitsweep.data.inputs import Inputs
from bitsweep.support.files import atomically

_IMAGES_FOR_EACH_THREAD = 8


def write_pixels(inputs: Inputs, path: Path, threads: int, most_bytes: int) -> bool:
    """Says whether it did. The file is empty if they are no images, or would take too much."""
    samples, tensor = inputs.samples, inputs.model.inputs[0]
    with atomically(path) as partial, partial.open("wb") as file:
        if not isinstance(samples, ImageSamples) or len(inputs) * prod(tensor.shape) > most_bytes:
            return False

        def pixels(entry: Entry, data: bytes | None) -> np.ndarray:
            return load_pixels(entry, tensor, samples.preprocessing, data)

        step = threads * _IMAGES_FOR_EACH_THREAD
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(inputs), step):
                entries = samples.items[start : start + step]
                # An archive is quick to read only in order.
                contents = [read_bytes(entry) if entry.member else None for entry in entries]
                file.writelines(array.data for array in pool.map(pixels, entries, contents))
    return True


def with_pixels(inputs: Inputs, path: Path) -> Inputs:
    """The same inputs, encoded from the file that `write_pixels` wrote for them."""
    shape = len(inputs), *inputs.model.inputs[0].shape
    stored = np.asarray(np.memmap(path, np.uint8, "r", shape=shape))
    pixels = dict(zip(inputs.samples.items, stored, strict=True))
    samples = inputs.samples.model_copy(update={"pixels": pixels})
    return inputs.model_copy(update={"samples": samples})
