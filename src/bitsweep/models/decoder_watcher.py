"""A stand-in for a language model's attention, which reads its form and acts as its cache."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from bitsweep.models.decoder_graph import DOMAIN
from bitsweep.results.decoder import AttentionNodes


class NoCacheError(Exception):
    """Its text follows "because"."""


class Watcher:
    """It keeps each layer's first keys and values, and repeats them as `cached` earlier tokens.

    `seen` are the queries, keys and values of the latest run's own tokens, layer by layer.
    """

    def __init__(self, positions: int) -> None:
        self.positions, self.layer, self.cached = positions, 0, 0
        self.is_tracing = False
        self.nodes: list[AttentionNodes] = []
        self.sizes: list[list[int]] = []
        self.seen: list[torch.Tensor] = []
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []

    def start(self, cached: int) -> None:
        self.layer, self.cached, self.seen = 0, cached, []

    def mask(self, mask_function: Callable[..., Any], **_: Any) -> Any:
        if self.is_tracing:
            return None
        mask: Any = torch.zeros(1, 1, 1, 1)
        mask.window = _window_of(mask_function, self.positions)
        return mask

    def attend(
        self, _module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> tuple[torch.Tensor, None]:
        layer, self.layer = self.layer, self.layer + 1
        if self.is_tracing:
            shape = query.shape[0], query.shape[2], query.shape[1], value.shape[3]
            facts: Any = {"layer": layer, "sizes": self.sizes[layer]}
            operator, tensors = f"{DOMAIN}::Attention", (query, key, value)
            mixed = torch.onnx.ops.symbolic(
                operator, tensors, facts, dtype=query.dtype, shape=shape
            )
            return mixed, None
        if layer == len(self.nodes):
            self._describe(query, key, value, attention_mask, options)
        self.seen += [x[:, :, -query.shape[2] :].clone() for x in (query, key, value)]
        if self.cached:
            pairs = zip(self._kept[layer], (key, value), strict=True)
            key, value = (after_repeated(kept, self.cached, new) for kept, new in pairs)
        return _attention(self.nodes[layer], query, key, value), None

    def _describe(self, query: Any, key: Any, value: Any, mask: Any, options: Any) -> None:
        if not hasattr(mask, "window"):
            raise NoCacheError("its attention has a mask or a bias of its own")
        name = f"attention{len(self.nodes)}"
        self.nodes.append(
            AttentionNodes(
                sources=(f"{name}.queries", f"{name}.keys", f"{name}.values"),
                mixed=name,
                scale=options.get("scaling") or query.shape[3] ** -0.5,
                window=mask.window,
                softcap=options.get("softcap") or 0,
            )
        )
        self.sizes.append([query.shape[1], key.shape[1], key.shape[3], value.shape[3]])
        self._kept.append((key, value))


def after_repeated(kept: torch.Tensor, count: int, new: torch.Tensor) -> torch.Tensor:
    """`count` tokens that repeat the kept ones, and then the new ones."""
    return torch.cat([kept[..., torch.arange(count) % kept.shape[-2], :], new], -2)


def _window_of(is_seen: Callable[..., Any], positions: int) -> int:
    """How many tokens the last one sees, or 0 if that is all of them."""
    keys, zero = torch.arange(positions)[None], torch.tensor(0)
    queries = torch.linspace(0, positions - 1, min(positions, 64)).long()[:, None]
    seen = is_seen(zero, zero, queries, keys)
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (queries - keys < window)):
        raise NoCacheError("its attention is neither causal nor a sliding window")
    return window % positions


def _attention(attention: AttentionNodes, query: Any, key: Any, value: Any) -> Any:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores, keys = query @ key.mT * attention.scale, torch.arange(key.shape[2])
    if attention.softcap:
        scores = torch.tanh(scores / attention.softcap) * attention.softcap
    distance = keys[-query.shape[2] :, None] - keys
    hidden = (distance < 0) | (distance >= (attention.window or len(keys)))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value).transpose(1, 2).contiguous()


@contextmanager
def watched(network: Any, watcher: Watcher) -> Iterator[None]:
    transformers.AttentionInterface.register(DOMAIN, watcher.attend)
    transformers.AttentionMaskInterface.register(DOMAIN, watcher.mask)
    with ExitStack() as stack:
        if not network._supports_attention_backend and not network._can_set_attn_implementation():
            raise NoCacheError("its attention does not go through transformers' interface")
        stack.callback(network.set_attn_implementation, network.config._attn_implementation)
        network.set_attn_implementation(DOMAIN)
        # Its own flattens the tokens, which would keep what follows out of the layer's kernel.
        stack.enter_context(patch.object(Conv1D, "forward", lambda x, y: y @ x.weight + x.bias))
        yield


@contextmanager
def fixed_rotations(network: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for module in network.modules():
            # It would look at the positions' values, though within the capacity nothing changes.
            if isinstance(kind := getattr(module, "rope_type", None), str | dict):
                fixed = "default" if isinstance(kind, str) else dict.fromkeys(kind, "default")
                stack.enter_context(patch.object(module, "rope_type", fixed))
        yield


class WithPositions(torch.nn.Module):
    def __init__(self, network: Any, watcher: Watcher) -> None:
        super().__init__()
        self.network, self.watcher = network, watcher
        # Early releases of transformers 5 count some positions by this argument.
        self._counts_apart = "cache_position" in inspect.signature(network.forward).parameters

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
        self.watcher.layer = 0
        more = {"cache_position": positions[0]} if self._counts_apart else {}
        return self.network(
            input_ids=tokens, position_ids=positions, use_cache=False, **more
        ).logits
