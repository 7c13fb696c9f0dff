"""A GGUF file, with llama.cpp's own defaults."""

import ctypes
import os
import weakref
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bitsweep.baselines.llamacpp.build import bridge, failure
from bitsweep.runtimes.generation import Extend

_CONTEXT_STEP = 256
"""llama.cpp rounds a context's positions up to a multiple of this."""
_AUTOMATIC = -1


class LlamaCpp:
    """The texts of a batch are read one after another.

    The context has only the positions that were needed so far. More would cost memory, and would
    make llama.cpp rotate short texts with LongRoPE's factors for long ones.
    """

    def __init__(
        self,
        path: Path,
        threads: int,
        batch: int,
        flash_attention: int = _AUTOMATIC,
        observer: object = None,
    ) -> None:
        """`observer` is a C function of the type that bridge.cc declares."""
        self._bridge = bridge()
        self._threads, self._flash_attention, self._observer = threads, flash_attention, observer
        self._model = ctypes.c_void_p(self._bridge.bridge_load(os.fsencode(path)))
        if not self._model:
            raise failure("load the model")
        self._loaded = ExitStack()
        self._loaded.callback(self._bridge.bridge_unload, self._model)
        self._opened = self._loaded.enter_context(ExitStack())
        weakref.finalize(self, self._loaded.close)
        self.positions: int = self._bridge.bridge_most_positions(self._model)
        self._vocabulary: int = self._bridge.bridge_vocabulary(self._model)
        self._context, self.capacity = ctypes.c_void_p(), 0
        self._text = np.empty(0, np.int32)

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        logits = np.empty((*inputs[0].shape, self._vocabulary), np.float32)
        for tokens, rows in zip(inputs[0], logits, strict=True):
            self._read(tokens, 0, rows)
        return [logits]

    def extender(self, _decoder: object = None) -> Extend:
        def extend(_function: str, tokens: np.ndarray, first: np.ndarray) -> np.ndarray:
            logits = np.empty((1, self._vocabulary), np.float32)
            self._read(tokens[0], int(first[0]), logits)
            return logits

        return extend

    def _open(self, positions: int) -> None:
        self._opened.close()
        self.capacity, wanted = 0, positions + -positions % _CONTEXT_STEP
        settings = self._threads, wanted, self._flash_attention, self._observer
        self._context = ctypes.c_void_p(self._bridge.bridge_open(self._model, *settings))
        if not self._context:
            raise failure(f"open a context of {wanted} positions")
        self._opened.callback(self._bridge.bridge_close, self._context)
        self.capacity = wanted

    def _read(self, tokens: np.ndarray, first: int, logits: np.ndarray) -> None:
        self._text = np.concatenate([self._text[:first], tokens.astype(np.int32)])
        if len(self._text) > self.capacity:
            self._open(len(self._text))
            first = 0
        unread = self._text[first:]
        arguments = unread.ctypes, len(unread), first, len(logits), logits.ctypes
        if self._bridge.bridge_extend(self._context, *arguments):
            raise failure(f"read {len(unread)} tokens")
