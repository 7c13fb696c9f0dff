"""How an image becomes an input: a model's setting, which its library keeps too."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from bitsweep.support.settings import Count, Finite, Positive, Settings, Whole, not_boolean

ImageLayout = Literal["nchw", "nhwc"]
ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _square(value: object) -> object:
    return (value, value) if isinstance(value, int) else value


class Preprocessing(Settings):
    """How an image becomes an input. The defaults are ImageNet's.

    `size` is for a model that leaves it open. `mean` and `std` are in the `channel_order`, for
    pixels from 0 to `pixel_range`. `first_class` is the output of ImageNet's class 0. A
    `crop` over 1 pads. Libraries differ in how they round the resized length and the crop's offset.
    A squash keeps the whole image unless a `crop` is stated beside it. A letterbox keeps it
    whatever the `crop`, and fills the rest with `pad_value`.
    `antialias` is for bilinear and bicubic: Pillow's have it, and OpenCV's, the letterbox's, not.
    """

    size: Annotated[tuple[Count, Count] | None, BeforeValidator(_square)] = None
    layout: Annotated[ImageLayout | None, ANY_CASE] = None
    channel_order: Annotated[Literal["rgb", "bgr"], ANY_CASE] = "rgb"
    pixel_range: Annotated[Literal[1, 255], BeforeValidator(not_boolean)] = 1
    first_class: Whole | None = None
    crop: Positive = Field(default=0.875, le=2)
    crop_rounding: Annotated[Literal["nearest", "down"], ANY_CASE] = "nearest"
    resize_rounding: Annotated[Literal["nearest", "down"], ANY_CASE] = "down"
    crop_mode: Annotated[Literal["center", "squash", "letterbox"], ANY_CASE] = "center"
    pad_value: Whole = Field(default=114, le=255)
    pad_position: Annotated[Literal["corner", "center"], ANY_CASE] = "center"
    antialias: bool | None = None
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic", "lanczos"], ANY_CASE] = (
        "bilinear"
    )
    mean: tuple[Finite, Finite, Finite] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)

    @model_validator(mode="before")
    @classmethod
    def _squash_keeps_all(cls, value: object) -> object:
        if isinstance(value, dict) and str(value.get("crop_mode")).lower() == "squash":
            return {"crop": 1} | value
        return value
