"""Number formats, each added by a row and, for a float, the function that unpacks it."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.dequantize import FLOAT_UNPACKERS
from bitsweep.formats import FORMATS, NumberFormat
from bitsweep.quantize.settings import Precision
from bitsweep.results.compilation import Compilation
from bitsweep.support.numerics import relative_error
from helpers.graphs import Builder, reference
from helpers.verifying import Row

E5M2 = NumberFormat("float8_e5m2", "e5m2", "e5m2", 8, ml_dtypes.float8_e5m2, is_scaled=True)
INT5 = NumberFormat("int5", "int5", "integer", 5, np.int8, fields=(4, 1))
WEIGHTS = np.random.default_rng(0).normal(size=(64, 48))


def unpack_e5m2(stored):
    """It is the upper byte of a float16."""
    bits = V.cast("uint16", stored) << V.splat(8, "uint16", V.lanes_of(stored))
    return V.cast("float32", V.reinterpret("float16", bits))


def built(folder, **weights):
    """The row, checked kernel by kernel against ONNX Runtime, and its layer's bits a weight."""
    g = Builder()
    row = Row(
        g.model(g("MatMul", g.input([1, 5, 64]), WEIGHTS)), folder, Precision(weights=weights)
    )
    assert row.compile().verify()["method"] == "kernels"
    x = np.random.default_rng(1).normal(size=(1, 5, 64)).astype(np.float32)
    assert relative_error(reference(onnx.load(row.source), x), [x @ WEIGHTS]) < 0.08
    functions = Compilation.read(folder / "compile.json").functions.values()
    (layer,) = (each for each in functions if each.operations)
    return row, 8 * layer.weight_bytes // WEIGHTS.size


def test_a_float_is_quantized_packed_and_unpacked(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="the format must be one of"):
        Precision(weights={"format": "e5m2", "bits": 8})
    monkeypatch.setitem(FORMATS, E5M2.name, E5M2)
    monkeypatch.setitem(FLOAT_UNPACKERS, E5M2.name, unpack_e5m2)
    row, bits = built(tmp_path, format="e5m2", bits=8)
    stored = max(map(numpy_helper.to_array, onnx.load(row.source).graph.initializer), key=np.size)
    assert stored.dtype == ml_dtypes.float8_e5m2 and bits == 8
    assert "e5m2" in (tmp_path / "compile.json").read_text()


def test_an_integer_is_packed_by_its_row_alone(tmp_path, monkeypatch):
    assert built(tmp_path / "before", bits=5)[1] >= 8
    monkeypatch.setitem(FORMATS, "int5", INT5)
    assert built(tmp_path / "after", bits=5)[1] == 5
