"""Models from Hugging Face: image classifiers, text encoders and causal language models."""

from __future__ import annotations

from typing import Any

import torch
from PIL import Image

from bitsweep.errors import BitsweepError, missing_extra
from bitsweep.models.sources.source import Source, crop_fraction, not_loaded, one_input
from bitsweep.settings import Input, Preprocessing

try:
    import transformers
except ImportError as error:
    raise missing_extra("transformers", "hf: models") from error

_TOKENS = 128
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_UNCROPPED_FROM = 384
"""ConvNeXt's processor, which ResNet uses too, squashes images of this size and more."""


def from_transformers(name: str, pretrained: bool, eager_attention: bool = True) -> Source:
    """`name` is on the hub, or a folder. No code that comes with a model is run."""
    try:
        return _load(name, pretrained, eager_attention)
    except BitsweepError:
        raise
    except Exception as error:
        raise not_loaded("transformers", name, error) from error


def _load(name: str, pretrained: bool, eager_attention: bool) -> Source:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = (config.architectures or [""])[0]
    kind = getattr(transformers, architecture, None) or transformers.MODEL_MAPPING[type(config)]
    if config.is_encoder_decoder or kind.main_input_name not in ("pixel_values", "input_ids"):
        raise BitsweepError(
            f"{name} is no image model, text encoder or causal language model. "
            "Give the part that you need as an ONNX file."
        )
    settings = {"dtype": torch.float32, "attn_implementation": "eager" if eager_attention else None}
    if pretrained:
        network = kind.from_pretrained(name, **settings)
    else:
        network = kind._from_config(config, **settings)
    labels = (
        tuple(config.id2label[i] for i in range(config.num_labels))
        if "Classification" in architecture
        else ()
    )
    if kind.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        size, preprocessing = _image_settings(processor)
        return Source(
            Network(network, ["pixel_values"]),
            one_input((3, *size)),
            preprocessing,
            class_names=labels,
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    is_causal = architecture.endswith(_CAUSAL)
    names = _TEXT_INPUTS[: 1 if is_causal else 2 + (getattr(config, "type_vocab_size", 0) > 1)]
    network.config.use_cache = False
    length = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
    return Source(
        Network(network, list(names)),
        dict.fromkeys(names, Input(shape=(1, length), dtype="int64")),
        text="causal" if is_causal else "encoder",
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        class_names=labels,
    )


class Network(torch.nn.Module):
    """Takes its tensors by position, and gives only tensors."""

    def __init__(self, network: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.network(**dict(zip(self._names, tensors, strict=True)))
        return {name: value for name, value in outputs.items() if torch.is_tensor(value)}


def _image_settings(processor: Any) -> tuple[tuple[int, int], Preprocessing]:
    own = processor.to_dict()
    short = own["size"].get("shortest_edge")
    size = (short, short) if short else (own["size"]["height"], own["size"]["width"])
    crop, is_squashed = 1.0, not short
    if short and own.get("crop_pct"):
        is_squashed = short >= _UNCROPPED_FROM
        crop = 1.0 if is_squashed else own["crop_pct"]
    elif own.get("do_center_crop"):
        resized, size = size[0], (own["crop_size"]["height"], own["crop_size"]["width"])
        crop = crop_fraction(size[0], max(resized, size[0]))
    # A processor multiplies the bytes by a factor of its own, where ours divides them by 255.
    gain = 255 * (own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 1)
    mean, std = (own["image_mean"], own["image_std"]) if own.get("do_normalize") else (0, 1)
    mean, std = ((torch.tensor(v, dtype=torch.float64).expand(3) / gain) for v in (mean, std))
    settings: dict[str, Any] = {
        "crop": crop,
        "crop_mode": "squash" if is_squashed else "center",
        "interpolation": Image.Resampling(own["resample"]).name,
        "channel_order": "bgr" if own.get("do_flip_channel_order") else "rgb",
    }
    return size, Preprocessing(**settings, mean=mean.tolist(), std=std.tolist())
