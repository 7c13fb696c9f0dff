"""Whether a language model gives its own logits from our cache, up to the cache's last position."""

import inspect
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from bitsweep.models.decoder_watcher import (
    NoCacheError,
    WithPositions,
    after_repeated,
    fixed_rotations,
    watched,
)
from bitsweep.models.size_search import Sizes, boundary
from bitsweep.results.decoder import LENGTH_AXIS
from bitsweep.support.numerics import FLOAT_TOLERANCE, relative_error

_CACHED_TOKENS = 4


def check_start(module: WithPositions, tokens: torch.Tensor, expected: torch.Tensor) -> None:
    """The first run also shows the watcher the model's attention."""
    for first, reason in (
        (0, "its attention computes more than a softmax of scaled products"),
        (_CACHED_TOKENS, "its tokens also meet outside attention, or it counts positions itself"),
    ):
        logits = _from_our_cache(module, tokens[:, first:], first)
        if not module.watcher.nodes:
            raise NoCacheError("it has no attention that goes through transformers' interface")
        if _differ([logits], [expected[:, first:]]):
            raise NoCacheError(reason)


def check_far(module: WithPositions, tokens: torch.Tensor, positions: int) -> None:
    """The tokens end texts of up to `positions`, whose earlier keys and values repeat their own.

    So a long text costs little more than a short one. The model gets them in its own kind of
    cache, and works out the positions for itself, as it does when it generates.
    """
    network, watcher, count = module.network, module.watcher, tokens.shape[1]
    takes_cache = "cache" in inspect.signature(network.forward).parameters
    past = DynamicCache()

    def from_its_cache() -> torch.Tensor:
        arguments = {"cache" if takes_cache else "past_key_values": past}
        return network(input_ids=tokens, use_cache=True, **arguments).logits

    from_its_cache()
    filled = list(past.layers)

    @cache
    def is_wrong_at(length: int) -> bool:
        # A long text can leave other frequencies in a rotary embedding, which a short one resets.
        network(input_ids=tokens, use_cache=False)
        got = [_from_our_cache(module, tokens, length - count), *watcher.seen]
        past.layers = [_RepeatedLayer(layer, length - count) for layer in filled]
        logits = from_its_cache()
        # Among thousands of keys, a wrong query can leave the logits nearly as they are.
        with watched(network, watcher):
            watcher.start(cached=0)
            from_its_cache()
        return _differ(got, [logits, *watcher.seen])

    def is_wrong(sizes: Sizes) -> bool:
        return is_wrong_at(sizes[LENGTH_AXIS])

    right = {LENGTH_AXIS: count}
    for length in sorted({math.isqrt(count * positions), (count + positions) // 2, positions}):
        if is_wrong(sizes := {LENGTH_AXIS: length}):
            most = boundary(right, sizes, is_wrong)[0][LENGTH_AXIS]
            raise NoCacheError(
                f"past {most} tokens it changes with the text's length or counts positions itself "
                f"(a range of 1..{most} in shapes gets a cache)"
            )
        right = sizes


class _RepeatedLayer(DynamicLayer):
    """It stores nothing new, so only one layer's keys and values are ever in memory."""

    def __init__(self, filled: Any, length: int) -> None:
        super().__init__()
        self.keys, self.values, self._length = filled.keys, filled.values, length
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self._length

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return (
            after_repeated(self.keys, self._length, keys),
            after_repeated(self.values, self._length, values),
        )


def _from_our_cache(module: WithPositions, tokens: torch.Tensor, first: int) -> torch.Tensor:
    module.watcher.start(cached=first)
    with watched(module.network, module.watcher), fixed_rotations(module.network):
        return module(tokens, first + torch.arange(tokens.shape[1])[None])


def _differ(got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    ours, theirs = ([tensor.numpy() for tensor in side] for side in (got, expected))
    return not relative_error(ours, theirs) < FLOAT_TOLERANCE
