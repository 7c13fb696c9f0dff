"""A user's weights, read without running any code that the file holds."""

import pickle
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line

_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPING_PREFIXES = ("", "module.", "model.", "_orig_mod.")
"""What DataParallel, Lightning and torch.compile put before every name."""


def load_checkpoint(module: torch.nn.Module, path: str) -> None:
    state = _read(path)
    while isinstance(state, Mapping) and (keys := [k for k in _WRAPPING_KEYS if k in state]):
        state = state[keys[0]]
    if not isinstance(state, Mapping):
        raise BitsweepError(f"{path} holds no named tensors. Save module.state_dict() instead.")
    tensors = module.state_dict(keep_vars=True)
    renamed = ({str(k).removeprefix(p): v for k, v in state.items()} for p in _WRAPPING_PREFIXES)
    weights = max(renamed, key=lambda candidate: len(candidate.keys() & tensors.keys()))
    # safetensors keeps a tensor that layers share under only one of its names.
    shared = {id(tensor): weights[name] for name, tensor in tensors.items() if name in weights}
    tied = {name: shared[id(tensor)] for name, tensor in tensors.items() if id(tensor) in shared}
    try:
        module.load_state_dict(tied | weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise BitsweepError(f"{path} does not fit the model. {cause}") from error


def _read(path: str) -> Any:
    try:
        if path.endswith(".safetensors"):
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise BitsweepError(
            f"{path} is damaged, or holds pickled objects, which could run code and are not "
            "loaded. Save only module.state_dict(), or use safetensors."
        ) from error
    except Exception as error:
        raise BitsweepError(f"{path} is not a readable checkpoint: {last_line(error)}") from error
