"""Runs the onnx package's operator tests through the compiler, and counts the outcomes.

python benchmarks/operators.py [OPERATOR ...]
"""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

import bitsweep.runtimes.lean_tvm  # noqa: F401

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.operators import OPERATORS, cases_of, outcome


def main() -> int:
    counts: Counter[str] = Counter()
    for operator in sys.argv[1:] or OPERATORS:
        for case in cases_of(operator):
            kind, detail = outcome(case)
            counts[kind] += 1
            if kind != "passed":
                print(f"{case.name}: {kind}: {detail}", flush=True)
    print(dict(counts))
    return int(bool(counts.keys() - {"passed", "refused"}))


if __name__ == "__main__":
    sys.exit(main())
