"""Models from timm."""

from __future__ import annotations

import timm
from pydantic import ValidationError

from bitsweep.errors import BitsweepError
from bitsweep.models.sources.source import Source, not_loaded, one_input, unknown_model
from bitsweep.settings import Preprocessing


def from_timm(name: str, pretrained: bool) -> Source:
    architecture = name.partition(".")[0]
    if ":" not in name and not timm.is_model(architecture):
        raise unknown_model("timm", architecture, timm.list_models())
    try:
        module = timm.create_model(name, pretrained=pretrained)
    except Exception as error:
        raise not_loaded("timm", name, error) from error
    data = timm.data.resolve_model_data_config(module)
    try:
        own = {key: data[key] for key in ("crop_mode", "interpolation", "mean", "std")}
        preprocessing = Preprocessing(crop=data["crop_pct"], **own)
    except ValidationError as error:
        raise BitsweepError(f"bitsweep cannot reproduce the preprocessing {data}.") from error
    return Source(module, one_input(data["input_size"]), preprocessing)
