"""An output whose size depends on the data."""

import numpy as np
import pytest
from onnx import TensorProto

from bitsweep.results.model import Export
from helpers.data import export
from helpers.graphs import Builder
from helpers.judging import arrays, swept


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def selecting(threshold, ending):
    g = Builder()
    x = g("Reshape", g.input([1, 8]), g.constant([8], "int64"))
    return g.model(ending(g, x, g("Greater", x, threshold)))


def as_row(g, values):
    return g("Reshape", values, g.constant([1, -1], "int64"))


def compressed(g, x, above):
    return as_row(g, g("Compress", x, above))


def sliced(g, x, above):
    count = g("ReduceSum", g("Cast", above, to=TensorProto.INT64))
    return as_row(g, g("Slice", x, g.constant([0], "int64"), count))


@pytest.mark.parametrize("ending", [compressed, sliced])
def test_an_output_whose_size_depends_on_the_data_holds_no_classes(ending):
    rows, result = swept(selecting(-0.5, ending), arrays(), w1a1=selecting(99, ending))
    assert (rows["fp32"].status, rows["fp32"].agreement, rows["fp32"].snr_db) == ("ok", None, None)
    assert rows["w1a1"].snr_db == pytest.approx(0) and result.best is rows["fp32"]


def test_scores_that_come_from_a_selection_are_still_classes(tmp_path):
    def pooled(g, x, above):
        total = g("ReduceSum", g("Compress", x, above))
        return g("Softmax", g("Mul", total, np.arange(3.0)[None]))

    models = [
        Export.read(export(selecting(-0.5, e), tmp_path)[1]).model for e in (pooled, compressed)
    ]
    assert [model.classes for model in models] == [3, None]
