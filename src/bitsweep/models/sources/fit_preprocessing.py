"""Finds the settings that reproduce a library's image processor, by running it on test images.

A processor's own settings do not tell what it does: each one's code reads them in its own way.
"""

from collections.abc import Callable, Iterable
from itertools import product

import numpy as np
from PIL import Image

from bitsweep.models.image_input import as_input
from bitsweep.models.sources.source import crop_fraction
from bitsweep.results.model import TensorInfo
from bitsweep.results.preprocessing import Preprocessing

Processor = Callable[[Image.Image], np.ndarray]
"""From an RGB image to [channels, height, width]."""
_Example = tuple[Image.Image, np.ndarray]
_SIZES = ((500, 375), (333, 500), (401, 300), (290, 437), (457, 311), (310, 403))
"""Wide and tall, with many remainders, so that the ways of rounding differ on them."""
_GRAIN = 5
_TOLERANCE = 1.0
"""In grey levels, on average. torch resizes within a third of one of Pillow."""
_ROUNDINGS = ("down", "nearest")
_LEAST_CROP, _MOST_CROP = 0.25, 1.9


def fit_preprocessing(process: Processor, size: tuple[int, int]) -> Preprocessing:
    """The nearest that the settings come. `size` is the height and width of the result."""
    colours = _colours(process, size)
    if colours is None:
        return Preprocessing(crop=1)
    examples = [example for example in _examples(process, size) if example[1].shape[1:] == size]
    if not examples:
        return colours

    def best(start: Preprocessing, **choices: Iterable[object]) -> Preprocessing:
        updates = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
        candidates = (start.model_copy(update=update) for update in updates)
        return min(candidates, key=lambda how: sum(_error(example, how) for example in examples))

    length = round(size[0] / _kept_fraction(process, size, colours))
    lengths = (max(length + step, 1) for step in (0, -1, 1))
    crops = [crop_fraction(size[0], length) for length in lengths]
    how = best(colours, crop=crops, crop_mode=("center", "squash"))
    how = best(how, crop=crops, crop_rounding=_ROUNDINGS, resize_rounding=_ROUNDINGS)
    how = best(how, interpolation=("bilinear", "bicubic"), antialias=(None, False))
    return best(how, interpolation=(how.interpolation, "nearest", "lanczos"))


def mismatch(process: Processor, size: tuple[int, int], how: Preprocessing) -> str | None:
    """How the processor's result differs from ours, if it does."""
    examples = _examples(process, size)
    if any(theirs.shape[1:] != size for _, theirs in examples):
        return f"its size follows each image's, where ours is {size[0]} x {size[1]}"
    error = max(_error(example, how) for example in examples)
    return None if error <= _TOLERANCE else f"they differ by {error:.0f} of 255 grey levels"


def _examples(process: Processor, size: tuple[int, int]) -> list[_Example]:
    """Grainy, so that a shift by one pixel shows. Antialiasing shows only in one that shrinks."""
    rng, examples = np.random.default_rng(0), []
    for width, height in (*_SIZES, (2 * max(size) + 71, 2 * max(size) + 13)):
        grain = rng.integers(0, 256, (height // _GRAIN, width // _GRAIN, 3), np.uint8)
        image = Image.fromarray(grain).resize((width, height), Image.Resampling.NEAREST)
        examples.append((image, process(image)))
    return examples


def _error(example: _Example, how: Preprocessing) -> float:
    image, theirs = example
    tensor = TensorInfo(name="image", dtype="float32", shape=(1, *theirs.shape))
    errors = np.abs(as_input(image, tensor, how)[0] - theirs).mean((1, 2))
    return float(np.mean(errors * how.std) * 255)


def _colours(process: Processor, size: tuple[int, int]) -> Preprocessing | None:
    """None if brighter pixels do not give larger values."""

    def centre(colour: str) -> np.ndarray:
        result = process(Image.new("RGB", size[::-1], colour)).astype(np.float64)
        return np.broadcast_to(result[:, result.shape[1] // 2, result.shape[2] // 2], 3)

    def rounded(values: np.ndarray) -> tuple[float, float, float]:
        first, second, third = (float(f"{value:.6g}") for value in values)
        return first, second, third

    black, white, red = map(centre, ("black", "white", "red"))
    if not (white > black).all():
        return None
    std = 1 / (white - black)
    is_bgr = np.argmax(np.round((red - black) * std, 3)) == 2
    order = {"channel_order": "bgr" if is_bgr else "rgb"}
    return Preprocessing.model_validate(
        {"crop": 1, "mean": rounded(0 - black * std), "std": rounded(std), **order}
    )


def _kept_fraction(process: Processor, size: tuple[int, int], colours: Preprocessing) -> float:
    """Of a ramp from black to white, the slope in the result tells how much of it is left."""
    ramp = Image.linear_gradient("L").resize(size[::-1], Image.Resampling.BILINEAR)
    result = process(ramp.convert("RGB"))[0]
    column = result[:, result.shape[1] // 2] * colours.std[0] * 255 / 256
    middle = column[len(column) // 4 : len(column) - len(column) // 4]
    slope = np.polyfit(np.arange(len(middle)), middle, 1)[0]
    return float(np.clip(slope * size[0], _LEAST_CROP, _MOST_CROP))
