"""llama.cpp's importance matrix: the mean square of each input of each weight, over a text."""

import ctypes
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitsweep.baselines.llamacpp.runner import LlamaCpp

_DOUBLES = ctypes.POINTER(ctypes.c_double)
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_int, _DOUBLES, _DOUBLES)


class _Entry(ctypes.Structure):
    """llama_model_imatrix_data"""

    _fields_ = (("name", ctypes.c_char_p), ("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def measure_importance(
    gguf_path: Path, batches: Iterable[np.ndarray], threads: int
) -> dict[str, np.ndarray]:
    """By the weight's name in the file, as [matrices, inputs]. The head is measured too."""
    squares: dict[str, np.ndarray] = {}
    counts: dict[str, np.ndarray] = {}

    def add(weight: bytes, matrices: int, width: int, sums: Any, tokens: Any) -> None:
        name = weight.decode()
        squares[name] = squares.get(name, 0) + np.ctypeslib.as_array(sums, (matrices, width))
        counts[name] = counts.get(name, 0) + np.ctypeslib.as_array(tokens, (matrices, 1))

    model = LlamaCpp(gguf_path, threads, 1, observer=_Observer(add))
    for tokens in batches:
        model.run([tokens])
    # All inputs count alike for an expert that no token chose.
    return {
        name: np.where(count, squares[name] / np.maximum(count, 1), 1).astype(np.float32)
        for name, count in counts.items()
    }


def as_c_array(importance: Mapping[str, np.ndarray]) -> ctypes.Array[_Entry]:
    """It points into the arrays, and ends with an empty entry."""
    entries = [
        _Entry(name.encode(), values.ctypes.data, values.size)
        for name, values in importance.items()
    ]
    return (_Entry * (len(entries) + 1))(*entries)
