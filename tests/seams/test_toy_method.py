"""A way to round weights, added by one class and one row."""

import numpy as np
import pytest
from onnx import numpy_helper

from bitsweep.quantize.methods.nearest import Nearest
from bitsweep.quantize.methods.table import METHODS
from bitsweep.quantize.settings import Precision
from helpers.graphs import Builder
from helpers.precisions import quantized

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (32, 16)).astype(np.float32)


class Truncating(Nearest):
    def round(self, rows, scale, zero, grid, limits_pairs):
        return grid.nearest(np.trunc(rows / scale) + zero)


def integers(folder, rounding):
    g = Builder()
    weights = {"bits": 5, "range": "fixed", "scale": 0.125, "rounding": rounding}
    model = g.model(g("MatMul", g.input([1, 32]), WEIGHTS))
    result, _ = quantized(model, folder, Precision(weights=weights))
    return max(map(numpy_helper.to_array, result.graph.initializer), key=np.size)


def test_a_precision_can_name_it_and_the_file_holds_its_integers(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="it must be one of nearest, gptq"):
        integers(tmp_path, "truncating")
    monkeypatch.setitem(METHODS, "truncating", Truncating)
    np.testing.assert_array_equal(integers(tmp_path, "truncating"), np.trunc(WEIGHTS * 8))


def test_gptq_has_both_its_names(tmp_path):
    gptq, nearest = (integers(tmp_path, name) for name in ("gptq", "nearest"))
    assert not np.array_equal(gptq, nearest)
