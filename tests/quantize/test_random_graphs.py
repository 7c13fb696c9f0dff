"""Seeded graphs of common operators, on their whole way through int8.

benchmarks/random_graphs.py runs more seeds.
"""

import numpy as np
import pytest

from helpers.graphs import Builder
from helpers.int8_properties import require_same_without_rounding, require_verified
from helpers.random_graphs import random_graph

ONCE_FAILED = (7, 63, 69, 117)


@pytest.mark.parametrize("seed", [*range(6), *ONCE_FAILED])
def test_a_random_graph_quantizes_compiles_and_verifies(seed, tmp_path):
    require_verified(random_graph(seed), tmp_path, batch=1 + seed % 2)


@pytest.mark.parametrize("seed", range(300, 320))
def test_a_random_graph_changes_only_by_its_rounding(seed, tmp_path):
    require_same_without_rounding(random_graph(seed), tmp_path)


@pytest.mark.parametrize("operator", ["Resize", "Clip", "Pad", "Slice"])
def test_uneven_channels_are_read_by_an_operator_that_leaves_an_input_empty(operator, tmp_path):
    rng, g = np.random.default_rng(0), Builder()
    gains = np.geomspace(0.01, 10, 16).reshape(-1, 1, 1, 1)
    x = g("Conv", g.input(["N", 8, 6, 6]), rng.normal(size=(16, 8, 1, 1)) * gains)
    others = {
        "Resize": lambda: ["", [1, 1, 2, 2]],
        "Clip": lambda: ["", 6.0],
        "Pad": lambda: [g.constant([1, 1], "int64"), "", g.constant([2], "int64")],
        "Slice": lambda: [
            *(g.constant([n], "int64") for n in (0, 1)),
            "",
            g.constant([1], "int64"),
        ],
    }
    depthwise = g("Conv", x, rng.normal(size=(16, 1, 3, 3)) / gains, group=16)
    model = g.model(g(operator, x, *others[operator]()), depthwise)
    quantized = require_same_without_rounding(model, tmp_path)
    (reader,) = (node for node in quantized.graph.node if node.op_type == operator)
    assert reader.input[0].endswith("_restored") and "" in reader.input
