"""Quantizes, compiles and verifies seeded random graphs in int8, and lists those that fail.

python benchmarks/random_graphs.py FIRST_SEED END_SEED
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import bitsweep.runtimes.lean_tvm  # noqa: F401

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.int8_properties import require_same_without_rounding, require_verified
from helpers.random_graphs import random_graph


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    arguments = parser.parse_args()
    seeds, failed = range(arguments.first, arguments.end), 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                model = random_graph(seed)
                require_same_without_rounding(model, Path(folder, "unrounded"))
                require_verified(model, Path(folder, "int8"), batch=1 + seed % 2)
            except Exception as error:  # noqa: BLE001
                failed += 1
                print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{failed} of {len(seeds)} graphs failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
