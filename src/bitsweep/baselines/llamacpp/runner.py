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
    """`run` reads a batch's texts one after another. Generation has as many `sequences`.

    The context has only the positions and sequences that were needed so far. More would cost
    memory, and make llama.cpp rotate short texts with LongRoPE's factors for long ones.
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
        self._context, self.capacity, self.sequences = ctypes.c_void_p(), 0, batch
        self._texts = [np.empty(0, np.int32)]

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        logits = np.empty((*inputs[0].shape, self._vocabulary), np.float32)
        for tokens, rows in zip(inputs[0], logits, strict=True):
            self._read({0: 0}, tokens[None], rows)
        return [logits]

    def extender(self, _decoder: object = None) -> Extend:
        def extend(_function: str, tokens: np.ndarray, first: np.ndarray) -> np.ndarray:
            starts = {sequence: int(start) for sequence, start in enumerate(first) if start >= 0}
            logits = np.empty((len(tokens), self._vocabulary), np.float32)
            self._read(starts, tokens, logits)
            return logits

        return extend

    def _open(self, positions: int) -> None:
        self._opened.close()
        self.capacity, wanted = 0, positions + -positions % _CONTEXT_STEP
        settings = self._threads, wanted, len(self._texts), self._flash_attention, self._observer
        self._context = ctypes.c_void_p(self._bridge.bridge_open(self._model, *settings))
        if not self._context:
            raise failure(f"open a context of {wanted} positions")
        self._opened.callback(self._bridge.bridge_close, self._context)
        self.capacity = wanted

    def _read(self, starts: dict[int, int], rows: np.ndarray, logits: np.ndarray) -> None:
        """`starts` has the first position of each row of tokens, by its sequence."""
        missing = max(starts) + 1 - len(self._texts)
        self._texts += [np.empty(0, np.int32)] * missing
        for (sequence, start), tokens in zip(starts.items(), rows.astype(np.int32), strict=True):
            self._texts[sequence] = np.concatenate([self._texts[sequence][:start], tokens])
        longest = max(map(len, self._texts))
        if missing > 0 or longest > self.capacity:
            self._open(longest)
            for sequence, text in enumerate(self._texts):
                if earlier := range(starts.get(sequence, len(text))):
                    self._evaluate({sequence: earlier}, logits[:1])
        spans = {sequence: range(at, at + rows.shape[1]) for sequence, at in starts.items()}
        self._evaluate(spans, logits)

    def _evaluate(self, spans: dict[int, range], logits: np.ndarray) -> None:
        """Reads these positions of each sequence's text, and gives the last rows of logits."""
        columns = (
            [self._texts[sequence][span.start : span.stop] for sequence, span in spans.items()],
            [np.full(len(span), sequence) for sequence, span in spans.items()],
            [np.arange(span.start, span.stop) for span in spans.values()],
        )
        arrays = [np.concatenate(parts, dtype=np.int32) for parts in columns]
        count, pointers = len(arrays[0]), (array.ctypes for array in arrays)
        if self._bridge.bridge_extend(self._context, *pointers, count, len(logits), logits.ctypes):
            raise failure(f"read {count} tokens")
