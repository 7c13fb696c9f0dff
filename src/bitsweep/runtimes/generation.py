"""Runs a language model's `prefill` and `decode`, which share one key-value cache."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bitsweep.support.errors import BitsweepError
from bitsweep.support.watchdog import time_limit

Extend = Callable[[str, np.ndarray, np.ndarray], np.ndarray]
"""Calls prefill or decode on tokens and the first one's position, with a cache of its own."""


class Generation:
    def __init__(self, extend: Extend, positions: int) -> None:
        self._extend, self.positions, self._position = extend, positions, 0

    def prefill(self, tokens: Sequence[int]) -> np.ndarray:
        """Starts a new text, and gives the logits of the token after it."""
        self._position = 0
        return self._run("prefill", tokens)

    def decode(self, token: int) -> np.ndarray:
        return self._run("decode", [token])

    def greedy(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        if not 0 < len(prompt) <= self.positions + 1 - count:
            raise BitsweepError(
                f"The prompt has {len(prompt)} tokens. It needs at least one, and with the {count} "
                f"new ones at most {self.positions + 1}."
            )
        token = 0
        for index in range(count):
            token = int((self.decode(token) if index else self.prefill(prompt)).argmax())
            yield token

    def _run(self, function: str, tokens: Sequence[int]) -> np.ndarray:
        arguments = (np.array(each, np.int64) for each in ([tokens], [self._position]))
        with time_limit():
            logits = self._extend(function, *arguments)
        self._position += len(tokens)
        return logits.ravel()
