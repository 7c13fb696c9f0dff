"""Exports a causal language model from transformers' own code, so that it can get a cache.

Its attention is watched through transformers' attention interface. Whether all else in it treats
each token alone is found by running it.
"""

from pathlib import Path
from typing import Any

import onnx
import torch

from bitsweep.models.decoder_check import check_far, check_start
from bitsweep.models.decoder_graph import normal_decoder
from bitsweep.models.decoder_watcher import (
    NoCacheError,
    Watcher,
    WithPositions,
    fixed_rotations,
    watched,
)
from bitsweep.models.guards import Guards
from bitsweep.models.torch_export import to_onnx
from bitsweep.results.decoder import LENGTH_AXIS, POSITIONS, Decoder
from bitsweep.results.model import BATCH_AXIS
from bitsweep.support.steplog import last_line, log

_DEFAULT_CAPACITY = 8192
_MOST_CACHED = 2**31 - 1
"""Values, which a kernel counts in 32 bits."""
_TRIED_TOKENS = 7


def export_decoder(
    network: Any, length: int, longest: int | None, scratch: Path
) -> tuple[onnx.ModelProto, Decoder, Guards]:
    """Its cache holds `longest` tokens or else the default number, and at least `length`."""
    config = network.config.get_text_config()
    positions = min(longest or max(_DEFAULT_CAPACITY, length), _most_positions(config))
    if positions < max(length, longest or 0, _TRIED_TOKENS):
        raise NoCacheError(f"it takes only {positions} tokens with the same rotations or positions")
    tokens = torch.arange(1, 1 + _TRIED_TOKENS)[None] * 37 % config.vocab_size
    watcher = Watcher(positions)
    module = WithPositions(network, watcher)
    with torch.no_grad():
        expected = network(input_ids=tokens).logits
        try:
            check_start(module, tokens, expected)
            heads, key_heads, *sizes = map(max, zip(*watcher.sizes, strict=True))
            most = _MOST_CACHED // (2 * len(watcher.nodes) * key_heads * max(sizes)) // 32 * 32
            if max(length, longest or 0) > most:
                raise NoCacheError(f"its cache would pass 8 GB above {most} tokens")
            check_far(module, tokens, min(positions, most))
            graph, guards = _traced(module, tokens, scratch)
        except NoCacheError:
            raise
        except Exception as error:
            log.info("the model cannot be exported for a cache", exc_info=True)
            cause = last_line(error.__cause__ or error).rstrip(".")
            raise NoCacheError(
                f"it cannot be exported for any number of tokens ({cause})"
            ) from error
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
    return normal_decoder(graph, decoder, watcher.nodes), decoder, guards


def _listed(tokens: Any) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def _most_positions(config: Any) -> int:
    """Past these, two kinds of rotary embedding change their frequencies for the whole text."""
    most = getattr(config, "max_position_embeddings", None) or _MOST_CACHED
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(nested for nested in rope.values() if isinstance(nested, dict))):
        if settings.get("rope_type") == "longrope":
            most = min(most, settings.get("original_max_position_embeddings", most))
    return int(most)


def _traced(
    module: WithPositions, tokens: torch.Tensor, scratch: Path
) -> tuple[onnx.ModelProto, Guards]:
    module.watcher.is_tracing, any_size = True, torch.export.Dim.DYNAMIC
    examples = tokens.repeat(2, 1), torch.arange(tokens.shape[1])[None]
    axes = {0: BATCH_AXIS, 1: LENGTH_AXIS}, {1: LENGTH_AXIS}
    dynamic_axes = tuple(dict.fromkeys(names, any_size) for names in axes)
    with watched(module.network, module.watcher), fixed_rotations(module.network):
        names = ["input_ids", POSITIONS]
        graph, program = to_onnx(module, examples, names, ["logits"], dynamic_axes, scratch)
    return graph, Guards(program, axes)
