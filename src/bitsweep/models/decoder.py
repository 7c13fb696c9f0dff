"""Exports a causal language model from transformers' own code, so that it can get a cache.

Its attention is watched through transformers' attention interface. Whether all else in it treats
each token alone is found by running it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from bitsweep.models.decoder_graph import DOMAIN, normal_decoder
from bitsweep.models.torch_export import to_onnx
from bitsweep.results.decoder import POSITIONS, AttentionNodes, Decoder
from bitsweep.support.numerics import FLOAT_TOLERANCE, relative_error
from bitsweep.support.steplog import last_line, log

_USUAL_CAPACITY = 8192
_MOST_CACHED = 2**31 - 1
"""Values, which a kernel counts in 32 bits."""
_TRIED_TOKENS, _CACHED_TOKENS = 7, 4


class NoCacheError(Exception):
    """Its text follows "because"."""


def export_decoder(
    network: Any, length: int, longest: int | None, scratch: Path
) -> tuple[onnx.ModelProto, Decoder]:
    """Its cache holds `longest` tokens or, without that, the usual number and at least `length`."""
    config = network.config.get_text_config()
    positions = min(longest or max(_USUAL_CAPACITY, length), _most_positions(config))
    if positions < max(length, longest or 0, _TRIED_TOKENS):
        raise NoCacheError(f"it takes only {positions} tokens with the same rotations or positions")
    tokens = torch.arange(1, 1 + _TRIED_TOKENS)[None] * 37 % config.vocab_size
    with torch.no_grad():
        expected = network(input_ids=tokens).logits
        try:
            with _watched(network, watcher := _Watcher(positions)):
                _try(module := _WithPositions(network, watcher), tokens, expected)
                graph = _traced(module, tokens, scratch)
        except NoCacheError:
            raise
        except Exception as error:
            log.info("the model cannot be exported for a cache", exc_info=True)
            cause = last_line(error.__cause__ or error).rstrip(".")
            raise NoCacheError(
                f"it cannot be exported for any number of tokens ({cause})"
            ) from error
    heads, key_heads, *sizes = map(max, zip(*watcher.sizes, strict=True))
    most = _MOST_CACHED // (2 * len(watcher.nodes) * key_heads * max(sizes)) // 32 * 32
    if max(length, longest or 0) > most:
        raise NoCacheError(f"its cache would pass 8 GB above {most} tokens")
    ends = [*_listed(config.eos_token_id), *_listed(network.generation_config.eos_token_id)]
    decoder = Decoder(
        layers=len(watcher.nodes),
        heads=heads,
        width=config.hidden_size,
        positions=min(positions, most),
        vocabulary=expected.shape[-1],
        end_token=next(iter(ends), None),
        key_heads=key_heads,
        key_size=max(sizes),
        other_end_tokens=tuple(dict.fromkeys(ends))[1:],
    )
    return normal_decoder(graph, decoder, watcher.nodes), decoder


def _listed(tokens: Any) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def _most_positions(config: Any) -> int:
    """Past these, two kinds of rotary embedding change their frequencies for the whole text."""
    most = getattr(config, "max_position_embeddings", None) or _MOST_CACHED
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if own.get("rope_type") == "longrope":
            most = min(most, own.get("original_max_position_embeddings", most))
    return int(most)


class _Watcher:
    """Stands in for attention. It keeps each layer's keys and values, to be the cache next time."""

    def __init__(self, positions: int) -> None:
        self.positions, self.layer, self.cached = positions, 0, 0
        self.is_tracing = False
        self.nodes: list[AttentionNodes] = []
        self.sizes: list[list[int]] = []
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []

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
        if self.cached:
            pairs = zip(self._kept[layer], (key, value), strict=True)
            key, value = (torch.cat([a[:, :, : self.cached], b], 2) for a, b in pairs)
        else:
            self._describe(query, key, value, attention_mask, options)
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


def _window_of(is_seen: Callable[..., Any], positions: int) -> int:
    """How many tokens the last one sees, or 0 if that is all of them."""
    keys, zero = torch.arange(positions)[None], torch.tensor(0)
    queries = torch.linspace(0, positions - 1, min(positions, 64)).long()[:, None]
    seen = is_seen(zero, zero, queries, keys)
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (queries - keys < window)):
        raise NoCacheError("its attention is neither causal nor a sliding window")
    return window % positions


def _attention(own: AttentionNodes, query: Any, key: Any, value: Any) -> Any:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores, keys = query @ key.mT * own.scale, torch.arange(key.shape[2])
    if own.softcap:
        scores = torch.tanh(scores / own.softcap) * own.softcap
    distance = keys[-query.shape[2] :, None] - keys
    hidden = (distance < 0) | (distance >= (own.window or len(keys)))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value).transpose(1, 2).contiguous()


@contextmanager
def _watched(network: Any, watcher: _Watcher) -> Iterator[None]:
    transformers.AttentionInterface.register(DOMAIN, watcher.attend)
    transformers.AttentionMaskInterface.register(DOMAIN, watcher.mask)
    with ExitStack() as stack:
        if not network._supports_attention_backend and not network._can_set_attn_implementation():
            raise NoCacheError("its attention does not go through transformers' interface")
        stack.callback(network.set_attn_implementation, network.config._attn_implementation)
        network.set_attn_implementation(DOMAIN)
        # Its own flattens the tokens, which would keep what follows out of the layer's kernel.
        stack.enter_context(patch.object(Conv1D, "forward", lambda x, y: y @ x.weight + x.bias))
        for module in network.modules():
            # It would look at the positions' values, though within the capacity nothing changes.
            if isinstance(kind := getattr(module, "rope_type", None), str | dict):
                fixed = "default" if isinstance(kind, str) else dict.fromkeys(kind, "default")
                stack.enter_context(patch.object(module, "rope_type", fixed))
        yield


class _WithPositions(torch.nn.Module):
    def __init__(self, network: Any, watcher: _Watcher) -> None:
        super().__init__()
        self.network, self.watcher = network, watcher

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
        self.watcher.layer = 0
        return self.network(input_ids=tokens, position_ids=positions, use_cache=False).logits


def _try(module: _WithPositions, tokens: torch.Tensor, expected: torch.Tensor) -> None:
    positions = torch.arange(tokens.shape[1])[None]
    for first, reason in (
        (0, "its attention computes more than a softmax of scaled products"),
        (_CACHED_TOKENS, "its tokens also meet outside attention, or it counts positions itself"),
    ):
        module.watcher.cached = first
        logits = module(tokens[:, first:], positions[:, first:])
        if not module.watcher.nodes:
            raise NoCacheError("it has no attention that goes through transformers' interface")
        if not relative_error([logits.numpy()], [expected[:, first:].numpy()]) < FLOAT_TOLERANCE:
            raise NoCacheError(reason)


def _traced(module: _WithPositions, tokens: torch.Tensor, scratch: Path) -> onnx.ModelProto:
    module.watcher.is_tracing, any_size = True, torch.export.Dim.DYNAMIC
    examples = tokens.repeat(2, 1), torch.arange(tokens.shape[1])[None]
    open_axes = {0: any_size, 1: any_size}, {1: any_size}
    return to_onnx(module, examples, ["input_ids", POSITIONS], ["logits"], open_axes, scratch)
