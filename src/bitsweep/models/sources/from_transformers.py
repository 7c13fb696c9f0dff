"""Models from Hugging Face: image models, text encoders and causal language models."""

import re
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from bitsweep.models.settings import Input
from bitsweep.models.sources.dense_tasks import is_dense, with_transformers_task
from bitsweep.models.sources.fit_preprocessing import fit_preprocessing, mismatch
from bitsweep.models.sources.sentence_pooling import sentence_task
from bitsweep.models.sources.source import (
    CLASSIFICATION,
    Loading,
    Source,
    cached_revision,
    not_loaded,
    one_input,
)
from bitsweep.results.model import Chat
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.results.task import StatedTask
from bitsweep.support.errors import BitsweepError, missing_extra

try:
    import transformers
except ImportError as error:
    raise missing_extra("transformers", "hf: models") from error

_TOKENS = 128
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_CLASSIFIER = re.compile(r"For(Image|Sequence)Classification")
_USUAL_SIDE = 224


def from_transformers(name: str, how: Loading) -> Source:
    """`name` is on the hub, or a folder. No code that comes with a model is run."""
    try:
        return _load(name, how.pretrained, how.eager_attention)
    except BitsweepError:
        raise
    except Exception as error:
        raise not_loaded("transformers", name, error) from error


def _load(name: str, pretrained: bool, eager_attention: bool) -> Source:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = (config.architectures or [""])[0]
    kind = getattr(transformers, architecture, None) or transformers.MODEL_MAPPING[type(config)]
    has_decoder = config.is_encoder_decoder and not is_dense(architecture)
    if has_decoder or kind.main_input_name not in ("pixel_values", "input_ids"):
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
    facts: dict[str, Any] = {
        "class_names": labels,
        "is_classifier": _is_classifier(config, architecture),
        "revision": cached_revision(name, [transformers.CONFIG_NAME]),
    }
    if kind.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        size, preprocessing = _image_settings(processor)
        source = Source(
            Network(network, ["pixel_values"]),
            one_input((3, *size)),
            preprocessing,
            notes=_processor_notes(processor, size, preprocessing),
            task=CLASSIFICATION if facts["is_classifier"] else _image_embedding(architecture),
            **facts,
        )
        return (
            with_transformers_task(source, config, processor) if is_dense(architecture) else source
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    is_causal = architecture.endswith(_CAUSAL)
    names = _TEXT_INPUTS[: 1 if is_causal else 2 + (getattr(config, "type_vocab_size", 0) > 1)]
    network.config.use_cache = False
    length = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
    if is_causal or facts["is_classifier"]:
        facts["task"] = StatedTask(name="language" if is_causal else "text-classification")
    elif kind is transformers.MODEL_MAPPING.get(type(config), None):
        facts["task"], facts["notes"] = sentence_task(name)
    if is_causal and tokenizer.chat_template:
        special = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
        facts["chat"] = Chat(template=tokenizer.get_chat_template(), tokens=special)
    if not is_causal and tokenizer.pad_token is not None:
        # The saved tokenizer then says which token pads.
        padding = {"pad_id": tokenizer.pad_token_id, "pad_token": tokenizer.pad_token}
        tokenizer.backend_tokenizer.enable_padding(**padding)
    return Source(
        Network(network, list(names)),
        dict.fromkeys(names, Input(shape=(1, length), dtype="int64")),
        text="causal" if is_causal else "encoder",
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        **facts,
    )


class Network(torch.nn.Module):
    """Takes its tensors by position, and gives only tensors."""

    def __init__(self, network: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.network(**dict(zip(self._names, tensors, strict=True)))
        return {name: value for name, value in outputs.items() if torch.is_tensor(value)}


def _is_classifier(config: Any, architecture: str) -> bool:
    """The same heads also serve regressions, and labels that do not exclude each other."""
    has_one_label = getattr(config, "problem_type", None) in (None, "single_label_classification")
    return bool(_CLASSIFIER.search(architecture)) and config.num_labels > 1 and has_one_label


def _image_embedding(architecture: str) -> StatedTask | None:
    """A backbone without a head gives one."""
    is_bare = architecture.endswith(("Model", "ModelWithProjection"))
    return StatedTask(name="embedding") if is_bare else None


def _processed(processor: Any, image: Image.Image) -> np.ndarray:
    result = processor(images=image, return_tensors="pt")["pixel_values"][0].numpy()
    if result.ndim != 3 or len(result) not in (1, 3):
        raise BitsweepError(
            f"{type(processor).__name__} makes {list(result.shape)} of an image, which is not one "
            "colour or grey image. Give the model as an ONNX file, and its inputs as an .npz."
        )
    return np.asarray(result, np.float32)


def _image_settings(processor: Any) -> tuple[tuple[int, int], Preprocessing]:
    # A processor that does not resize expects images of its stated size.
    stated = processor.to_dict().get("size") or {}
    side = stated.get("shortest_edge") or _USUAL_SIDE
    image = Image.new("RGB", (stated.get("width") or side, stated.get("height") or side))
    _, height, width = _processed(processor, image).shape
    return (height, width), fit_preprocessing(partial(_processed, processor), (height, width))


def _processor_notes(processor: Any, size: tuple[int, int], how: Preprocessing) -> tuple[str, ...]:
    if not (difference := mismatch(partial(_processed, processor), size, how)):
        return ()
    fix = "For scores on its own inputs, give them as an .npz"
    return (f"{type(processor).__name__}'s preprocessing is not reproduced: {difference}. {fix}",)
