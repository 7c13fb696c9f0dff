"""A mask: an image whose pixels are class numbers, or are black and white."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bitsweep.data.annotated.annotated_set import is_alike
from bitsweep.data.images.decoding import image_size, orientation_of, stored_values
from bitsweep.data.images.image_set import Entry
from bitsweep.data.images.orientation import upright_pixels
from bitsweep.support.errors import BitsweepError

WHITE = 255
_MOST = 65535
"""The highest class number, and white in 16 bits."""
_NEARLY_WHITE = 240
_GREY = 64
"""A soft edge passes through brighter values than this, and few sets have so many classes."""


def read_mask(file: Path, image: Entry) -> np.ndarray:
    """Upright, as its image is read. One that has the shape of the stored image turns with it."""
    mask = upright_pixels(_numbers(file), orientation_of(Entry(str(file))))
    width, height = image_size(image)
    if is_alike((height, width), mask.shape):
        return mask
    if is_alike((height, width), (turned := upright_pixels(mask, orientation_of(image))).shape):
        return turned
    raise BitsweepError(
        f"{file} is {mask.shape[1]} x {len(mask)}, but its image {width} x {height}. Give it the "
        "image's proportions."
    )


def is_white(mask: np.ndarray) -> np.ndarray:
    """For each pixel of a black-and-white mask, whether it is nearer to white."""
    return _in_eight_bits(mask) > WHITE // 2


def are_black_and_white(masks: Iterable[np.ndarray]) -> bool:
    """Whether they have white, and any grey is only the soft edge that resizing or a brush leaves.

    Class numbers fill whole regions, while an edge changes from each pixel to the next.
    """
    counts, flat_greys = np.zeros(WHITE + 1, np.int64), 0
    for mask in map(_in_eight_bits, masks):
        counts += np.bincount(mask.ravel(), minlength=len(counts))
        inner = mask[1:-1, 1:-1]
        is_flat = (inner > 0) & (inner < _NEARLY_WHITE)
        for neighbours in (mask[:-2, 1:-1], mask[2:, 1:-1], mask[1:-1, :-2], mask[1:-1, 2:]):
            is_flat &= inner == neighbours
        flat_greys += int(is_flat.sum())
    if not counts[_NEARLY_WHITE:].any():
        return False
    greys = int(counts[1:_NEARLY_WHITE].sum())
    return greys == 0 or (bool(counts[_GREY:WHITE].any()) and 2 * flat_greys < greys)


def _in_eight_bits(mask: np.ndarray) -> np.ndarray:
    return mask >> 8 if mask.max() > WHITE else mask


def _numbers(file: Path) -> np.ndarray:
    values = stored_values(Entry(str(file)))
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise BitsweepError(
                f"{file} holds colours, which do not tell the class numbers. Save the masks as "
                "palette or grey PNG."
            )
        values = values[..., 0]
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > _MOST:
        raise BitsweepError(f"{file} holds no class numbers from 0 to {_MOST:,}. Save it as PNG.")
    return values.astype(np.int32)
