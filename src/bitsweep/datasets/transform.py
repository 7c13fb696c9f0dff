"""From an image file to a model's input, the same for calibration and for scoring."""

from __future__ import annotations

import io
import math

import numpy as np
from PIL import Image

from bitsweep.datasets.image_set import Entry
from bitsweep.datasets.storage import read_bytes
from bitsweep.errors import BitsweepError
from bitsweep.models.info import TensorInfo
from bitsweep.settings import Preprocessing


def load_input(
    entry: Entry, tensor: TensorInfo, preprocessing: Preprocessing, data: bytes | None = None
) -> np.ndarray:
    """In the tensor's layout and type. Bytes are the pixels themselves, without mean or std."""
    is_first = tensor.image_layout(preprocessing.layout) == "nchw"
    channels, height, width = np.roll(tensor.shape[1:], 0 if is_first else 1).tolist()
    image = _cut_out(_decoded(entry, data), (height, width), preprocessing)
    mean, std = (np.array(v, np.float32) for v in (preprocessing.mean, preprocessing.std))
    if channels == 1:
        image, mean, std = image.convert("L"), mean.mean(), std.mean()
    pixels = np.atleast_3d(np.asarray(image))
    if preprocessing.channel_order == "bgr":
        pixels = pixels[..., ::-1]
    if tensor.dtype != "uint8":
        pixels = (pixels.astype(np.float32) / (255 // preprocessing.pixel_range) - mean) / std
    return np.ascontiguousarray(pixels.transpose(2, 0, 1) if is_first else pixels, tensor.dtype)[
        None
    ]


def _decoded(entry: Entry, data: bytes | None) -> Image.Image:
    """Like timm's loader, this ignores EXIF rotation."""
    try:
        with Image.open(io.BytesIO(read_bytes(entry) if data is None else data)) as file:
            image = file.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BitsweepError(
            f"{entry.name} is not a readable image ({cause}). Replace it or remove it."
        ) from error
    if not entry.box:
        return image
    left, top, right, bottom = (round(v) for v in np.multiply(entry.box, image.size * 2))
    return image.crop((left, top, right, bottom))


def _cut_out(image: Image.Image, size: tuple[int, int], how: Preprocessing) -> Image.Image:
    height, width = size
    image = image.resize(_resized(image, size, how), Image.Resampling[how.interpolation.upper()])
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _resized(
    image: Image.Image, size: tuple[int, int], preprocessing: Preprocessing
) -> tuple[int, int]:
    """The width and height before the centre is cut out, rounded as timm rounds them."""
    height, width = (math.floor(side / preprocessing.crop) for side in size)
    if preprocessing.crop_mode == "squash":
        return width, height
    if height == width:
        short = min(image.size)
        return int(width * image.width / short), int(height * image.height / short)
    ratio = min(image.height / height, image.width / width)
    return round(image.width / ratio), round(image.height / ratio)
