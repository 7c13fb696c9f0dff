"""The class of transformers' that a checkpoint is for, with all its weights and no others."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from bitsweep.models.sources.dense_tasks import is_dense
from bitsweep.models.sources.sentence_pooling import SentenceModules
from bitsweep.models.sources.source import Loading
from bitsweep.support.errors import BitsweepError

_TASK_HEAD = re.compile(r"\w*classifier|score|qa_outputs|decode_head|class_embed")
_NAME_THE_CLASS = "Set `architectures` in its config.json to the class that it was saved from."


class Network(torch.nn.Module):
    """Takes its tensors by position, and gives only tensors."""

    def __init__(self, network: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.input_names = network, names

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.network(**dict(zip(self.input_names, tensors, strict=True)))
        return {name: value for name, value in outputs.items() if torch.is_tensor(value)}


def load_network(name: str, modules: SentenceModules, how: Loading) -> tuple[Any, tuple[str, ...]]:
    """The network in eval mode, and notes on it."""
    where = {"subfolder": modules.subfolder}
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **where)
    kind = _class_of(name, config, modules.is_pooled)
    attention = "eager" if how.eager_attention else None
    settings = {"dtype": torch.float32, "attn_implementation": attention}
    # Only the checkpoint shows which parts the trained model has.
    if not (how.pretrained or how.as_trained):
        return kind._from_config(config, **settings).eval(), ()
    network, found = kind.from_pretrained(name, output_loading_info=True, **where, **settings)
    notes = _require_weights(name, network, found["missing_keys"])
    if not config.architectures and not modules.is_pooled:
        _require_no_head(name, config, found["unexpected_keys"])
        notes += (f"its config names no architecture, so it is run as {kind.__name__}",)
    return network.eval(), notes


def _class_of(name: str, config: Any, is_pooled: bool) -> Any:
    architecture = (config.architectures or [""])[0]
    # sentence-transformers loads the bare encoder, whatever head the config names.
    if not architecture or (is_pooled and not architecture.endswith("EncoderModel")):
        kind = transformers.MODEL_MAPPING[type(config)]
    elif not (kind := getattr(transformers, architecture, None)):
        raise BitsweepError(
            f"{name} is a {architecture}, which transformers does not have, and no code that comes "
            "with a model is run. Set `architectures` in its config.json to one of transformers' "
            "classes, or give the model as an ONNX file."
        )
    has_decoder = config.is_encoder_decoder and not is_dense(architecture)
    if has_decoder or kind.main_input_name not in ("pixel_values", "input_ids"):
        raise unsupported(name)
    return kind


def unsupported(name: str) -> BitsweepError:
    return BitsweepError(
        f"{name} is no image model, text encoder or causal language model. "
        "Give the part that you need as an ONNX file."
    )


def _require_weights(name: str, network: Any, missing: Iterable[str]) -> tuple[str, ...]:
    """transformers fills in random ones. A bare model can do without its pooler."""
    lacking = sorted(key for key in missing if not key.endswith(".num_batches_tracked"))
    pooler = [key for key in lacking if key.startswith("pooler.")]
    is_optional = "add_pooling_layer" in inspect.signature(type(network).__init__).parameters
    if needed := [key for key in lacking if not (is_optional and key in pooler)]:
        more = f" and {len(needed) - 1} more" if needed[1:] else ""
        raise BitsweepError(
            f"{name} has no weights for {needed[0]}{more}, which {type(network).__name__} needs. "
            f"{_NAME_THE_CLASS} If that is the class, save or download the model again."
        )
    if not pooler:
        return ()
    network.pooler = None
    return ("has no weights for a pooler, so it gives no pooler_output",)


def _require_no_head(name: str, config: Any, unused: Iterable[str]) -> None:
    """An encoder's head for pretraining is no part of what it is used for."""
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if heads := sorted(key for key in unused if _TASK_HEAD.match(key) or not is_encoder):
        raise BitsweepError(
            f"{name} holds {heads[0]}, but its config does not say for what. {_NAME_THE_CLASS}"
        )
