"""Runs the onnx package's operator tests through the compiler, and counts the outcomes.

python benchmarks/operators.py [--store] [OPERATOR ...]

It fails if an outcome is not the stored one. --store records the passes and refusals as expected.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import bitsweep.runtimes.lean_tvm  # noqa: F401

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.operators import (
    OPERATORS,
    OUTCOMES_FILE,
    cases_of,
    expected_outcomes,
    is_expected,
    outcome,
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=OPERATORS)
    parser.add_argument("--store", action="store_true")
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    expected, surprises = expected_outcomes(), []
    for operator in arguments.operators:
        for case in cases_of(operator):
            kind, detail = outcome(case)
            counts[kind] += 1
            if kind != "passed":
                print(f"{case.name}: {kind}: {detail}", flush=True)
            if arguments.store and kind in ("passed", "refused"):
                expected[case.name] = kind
            if not is_expected(case, kind):
                surprises.append(case.name)
    if arguments.store:
        OUTCOMES_FILE.write_text(json.dumps(expected, indent=0, sort_keys=True) + "\n")
    print(dict(counts))
    if surprises:
        print("not as expected:", *surprises)
    return int(bool(surprises))


if __name__ == "__main__":
    sys.exit(main())
