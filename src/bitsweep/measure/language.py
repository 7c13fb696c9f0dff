"""What only a language model's library has: prefill and decode, to be checked and timed."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import numpy as np

from bitsweep.description import is_described, read_description
from bitsweep.runtimes.runner import Artifact
from bitsweep.settings import Latency

if TYPE_CHECKING:
    from bitsweep.models.decoder import Decoder
    from bitsweep.runtimes.generation import Generation

_DECODED = 32
_CHECKED_STEPS = 3


def decoder_of(artifact: Artifact) -> Decoder | None:
    if artifact.runtime != "tvm" or not is_described(artifact.path):
        return None
    if not (described := read_description(artifact.path)["decoder"]):
        return None
    from bitsweep.models.decoder import Decoder

    return Decoder(**described)


def generation_of(library: Any, decoder: Decoder) -> Generation:
    from bitsweep.runtimes.generation import Generation

    return Generation(library.machine, decoder)


def last_logits(generation: Generation, tokens: np.ndarray) -> np.ndarray:
    """Those of the last few tokens: one from prefill, and the others from decode."""
    steps = min(_CHECKED_STEPS, len(tokens) - 1)
    first = generation.prefill(tokens[: len(tokens) - steps].tolist())
    return np.array([first, *map(generation.decode, tokens[len(tokens) - steps :].tolist())])


def tokens_per_second(
    artifact: Artifact, decoder: Decoder, tokens: np.ndarray, threads: int, least: Latency
) -> dict[str, Any]:
    """Each round reads a prompt of the model's length, and then decodes after it."""
    generation = generation_of(artifact.open(threads), decoder)
    steps = min(_DECODED, decoder.positions // 2)
    prompt = tokens[: decoder.positions - steps].tolist()
    rounds = []
    for _ in range(1 + least.rounds):
        times = [time.perf_counter()]
        times += (time.perf_counter() for _ in generation.greedy(prompt, 1 + steps))
        rounds.append(np.diff(times))
    seconds = np.array(rounds[1:])
    return {
        "prefill_tokens_per_second": len(prompt) / float(np.median(seconds[:, 0])),
        "decode_tokens_per_second": 1 / float(np.median(seconds[:, 1:])),
        "prompt_tokens": len(prompt),
        "generation_samples_ms": (1000 * seconds).tolist(),
    }
