"""What only a language model's library has: prefill and decode, to be checked and timed."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from bitsweep.baselines import table as baselines
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.settings import Latency
from bitsweep.results.decoder import Decoder
from bitsweep.results.library import has_info, read_info
from bitsweep.results.measurements import Times
from bitsweep.runtimes.generation import Generation

_DECODED = 32
_CHECKED_STEPS = 3


def decoder_of(artifact: Artifact) -> Decoder | None:
    is_ours = artifact.runtime == "tvm" and has_info(artifact.path)
    return read_info(artifact.path).decoder if is_ours else None


def generates(artifact: Artifact) -> bool:
    return baselines.generates(artifact.runtime) or bool(decoder_of(artifact))


def generation_of(library: Any, decoder: Decoder | None) -> Generation:
    return Generation(
        library.extender(decoder), decoder.positions if decoder else library.positions
    )


def last_logits(generation: Generation, tokens: np.ndarray) -> np.ndarray:
    """Those of the last few tokens: one from prefill, and the others from decode."""
    steps = min(_CHECKED_STEPS, len(tokens) - 1)
    first = generation.prefill(tokens[: len(tokens) - steps].tolist())
    return np.array([first, *map(generation.decode, tokens[len(tokens) - steps :].tolist())])


def time_generation(
    library: Any,
    artifact: Artifact,
    tokens: np.ndarray,
    least: Latency,
    result: Times,
) -> None:
    """Each round reads a prompt of the model's length, and then decodes after it."""
    generation = generation_of(library, decoder_of(artifact))
    steps = min(_DECODED, generation.positions // 2)
    prompt = tokens[: generation.positions - steps].tolist()
    rounds = []
    for _ in range(1 + least.rounds):
        times = [time.perf_counter()]
        times += (time.perf_counter() for _ in generation.greedy(prompt, 1 + steps))
        rounds.append(np.diff(times))
    seconds = np.array(rounds[1:])
    result.prefill_tokens_per_second = len(prompt) / float(np.median(seconds[:, 0]))
    result.decode_tokens_per_second = 1 / float(np.median(seconds[:, 1:]))
    result.prompt_tokens, result.generation_samples_ms = len(prompt), (1000 * seconds).tolist()
