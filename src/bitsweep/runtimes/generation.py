"""Runs a language model's `prefill` and `decode`, which share one key-value cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm

from bitsweep.results.decoder import Decoder
from bitsweep.support.errors import BitsweepError
from bitsweep.support.watchdog import time_limit


class Generation:
    """`machine` is a virtual machine in this process. `on_gpu`, the library keeps the cache."""

    def __init__(self, machine: Any, decoder: Decoder, on_gpu: bool = False) -> None:
        self._prefill, self._decode, self.decoder = machine["prefill"], machine["decode"], decoder
        self._cache = None if on_gpu else tvm.runtime.empty(decoder.cache_shape, "float32")
        if on_gpu:
            self._prefill = self._decode = machine["extend"]
        self._place = 0

    def prefill(self, tokens: Sequence[int]) -> np.ndarray:
        """Starts a new text, and gives the logits of the token after it."""
        self._place = 0
        return self._run(self._prefill, tokens)

    def decode(self, token: int) -> np.ndarray:
        return self._run(self._decode, [token])

    def greedy(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        if not 0 < len(prompt) <= self.decoder.positions + 1 - count:
            raise BitsweepError(
                f"The prompt has {len(prompt)} tokens. It needs at least one, and with the {count} "
                f"new ones at most {self.decoder.positions + 1}."
            )
        token = 0
        for index in range(count):
            token = int((self.decode(token) if index else self.prefill(prompt)).argmax())
            yield token

    def _run(self, function: Any, tokens: Sequence[int]) -> np.ndarray:
        arguments = (
            tvm.runtime.tensor(np.array(each, np.int64)) for each in ([tokens], [self._place])
        )
        with time_limit():
            if self._cache is None:
                logits = function(*arguments)
            else:
                logits, self._cache = function(*arguments, self._cache)
        self._place += len(tokens)
        return logits.numpy().ravel()
