"""From an image to a model's input, the same for calibration and for scoring."""

import math

import numpy as np
from PIL import Image

from bitsweep.results.model import TensorInfo
from bitsweep.results.preprocessing import Preprocessing

_THIN = 16
"""Of an image that is this many times as long as what is kept of it, only that part is resized."""


def as_input(image: Image.Image, tensor: TensorInfo, preprocessing: Preprocessing) -> np.ndarray:
    """In the tensor's layout and type. Bytes are the pixels themselves, without mean or std."""
    is_first = tensor.image_layout(preprocessing.layout) == "nchw"
    channels, height, width = np.roll(tensor.shape[1:], 0 if is_first else 1).tolist()
    image = _cut_out(image, (height, width), preprocessing)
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


def _cut_out(image: Image.Image, size: tuple[int, int], how: Preprocessing) -> Image.Image:
    height, width = size
    resized, method = _resized(image, size, how), Image.Resampling[how.interpolation.upper()]
    left, top = _offset(resized[0] - width, how), _offset(resized[1] - height, how)
    kept = left, top, left + width, top + height
    if math.prod(resized) <= _THIN * width * height:
        return image.resize(resized, method).crop(kept)
    x0, y0, x1, y1 = np.clip(kept, 0, resized * 2).tolist()
    box = np.multiply((x0, y0, x1, y1), image.size * 2) / (resized * 2)
    part = image.resize((x1 - x0, y1 - y0), method, tuple(box))
    return part.crop((left - x0, top - y0, left - x0 + width, top - y0 + height))


def _offset(spare: int, how: Preprocessing) -> int:
    """A negative one pads with black, and every library rounds that towards zero."""
    return round(spare / 2) if spare > 0 and how.crop_rounding == "nearest" else int(spare / 2)


def _resized(
    image: Image.Image, size: tuple[int, int], preprocessing: Preprocessing
) -> tuple[int, int]:
    """The width and height before the centre is cut out, by default as timm rounds them."""
    height, width = (math.floor(side / preprocessing.crop) for side in size)
    if preprocessing.crop_mode == "squash":
        return width, height
    if height == width and preprocessing.resize_rounding == "down":
        short = min(image.size)
        return int(width * image.width / short), int(height * image.height / short)
    ratio = min(image.height / height, image.width / width)
    return round(image.width / ratio), round(image.height / ratio)
