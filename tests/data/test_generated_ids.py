"""Generated inputs that index a table reach all of its rows, and none beyond."""

import numpy as np
import pytest

from bitsweep.data.kinds.seeded import random_sample
from bitsweep.models.index_spans import index_spans
from bitsweep.results.model import TensorInfo
from helpers.graphs import Builder, reference


def table(g, rows):
    return g.constant(np.arange(rows))


def ints(g, value):
    return g.constant(value, "int64")


LOOKUPS = {
    "plain": (lambda g, x: g("Gather", table(g, 9), x), 9),
    "cast": (lambda g, x: g("Gather", table(g, 9), g("Cast", g("Flatten", x), to=6)), 9),
    "another axis": (lambda g, x: g("Gather", np.arange(5)[None], x, axis=-1), 5),
    "offset": (lambda g, x: g("Gather", table(g, 9), g("Add", x, ints(g, 2))), 7),
    "two tables": (lambda g, x: g("Min", *(g("Gather", table(g, n), x) for n in (9, 4))), 4),
    "quantized": (lambda g, x: g("Gather", g.dequantize(np.arange(6), 1), x), 6),
    "one-hot": (lambda g, x: g("ArgMax", g("OneHot", x, ints(g, 8), [0, 1]), axis=-1), 8),
    "indexing": (lambda g, x: g("GatherND", table(g, 9), g("Unsqueeze", x, ints(g, [2]))), 9),
}


@pytest.mark.parametrize(("look_up", "rows"), LOOKUPS.values(), ids=LOOKUPS)
def test_ids_reach_every_row_that_they_can(look_up, rows):
    g = Builder()
    model = g.model(look_up(g, g.input([1, 200], "int64", "ids")))
    tensor = TensorInfo(name="ids", dtype="int64", shape=(1, 200), span=index_spans(model)["ids"])
    (ids,) = random_sample([tensor], 0)
    assert set(ids.flat) == set(range(rows))
    assert len(np.unique(reference(model, ids)[0])) == rows


def test_a_mask_that_is_summed_to_positions_has_no_span():
    g = Builder()
    ids, mask = (g.input([1, 8], "int64", name) for name in ("ids", "mask"))
    positions = g("Gather", table(g, 9), g("CumSum", mask, ints(g, 1)))
    assert index_spans(g.model(g("Add", g("Gather", table(g, 50), ids), positions))) == {"ids": 50}


@pytest.mark.parametrize(("dtype", "highest"), [("uint8", 255), ("bool", 1), ("float32", 299)])
def test_ids_fit_their_type(dtype, highest):
    (ids,) = random_sample([TensorInfo(name="x", dtype=dtype, shape=(1, 5000), span=300)], 0)
    assert set(ids.flat) == set(range(highest + 1))
