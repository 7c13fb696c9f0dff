"""EXIF's orientations, for the boxes and masks that were drawn on a photograph as it is stored."""

from typing import NamedTuple

import numpy as np


class Orientation(NamedTuple):
    """What makes a stored image upright: first the swap of its axes, then the two mirrors."""

    swaps_axes: bool = False
    mirrors_x: bool = False
    mirrors_y: bool = False


BY_EXIF_TAG = {
    2: Orientation(mirrors_x=True),
    3: Orientation(mirrors_x=True, mirrors_y=True),
    4: Orientation(mirrors_y=True),
    5: Orientation(swaps_axes=True),
    6: Orientation(swaps_axes=True, mirrors_x=True),
    7: Orientation(swaps_axes=True, mirrors_x=True, mirrors_y=True),
    8: Orientation(swaps_axes=True, mirrors_y=True),
}


def upright_pixels(pixels: np.ndarray, orientation: Orientation) -> np.ndarray:
    """`pixels` are [height, width]."""
    if orientation.swaps_axes:
        pixels = pixels.T
    return pixels[:: -1 if orientation.mirrors_y else 1, :: -1 if orientation.mirrors_x else 1]


def upright_corners(corners: np.ndarray, orientation: Orientation) -> np.ndarray:
    """`corners` are each box's left, top, right and bottom, in fractions of the image."""
    left, top, right, bottom = corners.T
    if orientation.swaps_axes:
        left, top, right, bottom = top, left, bottom, right
    if orientation.mirrors_x:
        left, right = 1 - right, 1 - left
    if orientation.mirrors_y:
        top, bottom = 1 - bottom, 1 - top
    return np.column_stack([left, top, right, bottom])
