"""Seeded graphs of common operators, on their whole way through int8.

benchmarks/random_graphs.py runs more seeds.
"""

import pytest

from helpers.int8_properties import require_same_without_rounding, require_verified
from helpers.random_graphs import random_graph

ONCE_FAILED = (7, 63, 69, 117, 1043, 3091)


@pytest.mark.parametrize("seed", [*range(6), *ONCE_FAILED])
def test_a_random_graph_quantizes_compiles_and_verifies(seed, tmp_path):
    require_verified(random_graph(seed), tmp_path, batch=1 + seed % 2)


@pytest.mark.parametrize("seed", range(300, 320))
def test_a_random_graph_changes_only_by_its_rounding(seed, tmp_path):
    require_same_without_rounding(random_graph(seed), tmp_path)
