"""A GGUF file, with llama.cpp's own defaults."""

import ctypes
import os
from pathlib import Path

import numpy as np

from bitsweep.runtimes.generation import Extend
from bitsweep.runtimes.llamacpp.build import bridge, failure

_MOST_POSITIONS = 8192
_AUTOMATIC = -1


class LlamaCpp:
    """The texts of a batch are read one after another."""

    def __init__(
        self, path: Path, threads: int, batch: int, flash_attention: int = _AUTOMATIC
    ) -> None:
        self._bridge = bridge()
        opened = self._bridge.bridge_open(
            os.fsencode(path), threads, _MOST_POSITIONS, flash_attention
        )
        if not opened:
            raise failure("load the model")
        self._context = ctypes.c_void_p(opened)
        self.positions: int = self._bridge.bridge_positions(self._context)
        self._vocabulary: int = self._bridge.bridge_vocabulary(self._context)

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        logits = np.empty((*inputs[0].shape, self._vocabulary), np.float32)
        for tokens, own in zip(inputs[0], logits, strict=True):
            self._read(tokens, 0, own)
        return [logits]

    def extender(self, _decoder: object = None) -> Extend:
        def extend(_function: str, tokens: np.ndarray, first: np.ndarray) -> np.ndarray:
            self._read(tokens[0], int(first[0]), logits := np.empty((1, self._vocabulary), "f4"))
            return logits

        return extend

    def _read(self, tokens: np.ndarray, first: int, logits: np.ndarray) -> None:
        given = tokens.astype(np.int32)
        arguments = given.ctypes, len(given), first, len(logits), logits.ctypes
        if self._bridge.bridge_extend(self._context, *arguments):
            raise failure(f"read {len(given)} tokens")
