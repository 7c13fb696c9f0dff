"""What the checks of indices cost a text encoder, at a fixed length and with a range of lengths.

python benchmarks/guards.py hf:google-bert/bert-base-uncased
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from common import print_row
from ranges import TIMED, compiled

from bitsweep.compiler.frontend.guards.checker import Guard
from bitsweep.data.tokens import token_arrays
from bitsweep.measure.settings import Latency
from bitsweep.measure.together import time_in_turns
from bitsweep.results.library import read_info
from bitsweep.runtimes.instrument import time_native_calls
from bitsweep.sweep.config.resolve import resolve_sweep

SECONDS = 4


def measure(source: str, length: int | str, scratch: Path) -> None:
    sweep = resolve_sweep([])
    plan, threads = sweep.plan("O3"), sweep.threads
    checked = compiled(source, length, scratch / "checked", plan, threads)
    with mock.patch.object(Guard, "__call__", return_value=None):
        unchecked = compiled(source, length, scratch / "unchecked", plan, threads)
    info, tokens = read_info(checked.path), np.random.default_rng(0).integers(1000, 20000, TIMED)
    inputs = token_arrays(info.model.inputs, tokens.tolist(), length=TIMED)
    times = time_native_calls(checked.open(threads), info.program.main.functions, inputs, SECONDS)
    guards = [x for name, calls in times.items() if name.startswith("guard_") for x in calls]
    share = sum(guards) / sum(map(sum, times.values()))
    ours, theirs = time_in_turns(
        [checked, unchecked], inputs, threads, Latency(rounds=20, seconds=SECONDS)
    )
    added = len(info.program.main.steps) - len(read_info(unchecked.path).program.main.steps)
    print_row(length, len(guards), f"{share:.4%}", added, ours.speedup_over(theirs))


if __name__ == "__main__":
    print_row("length", "guards", "their share of a run", "calls added", "speed against none")
    for length in (TIMED, "1..512"):
        with tempfile.TemporaryDirectory() as folder:
            measure(sys.argv[1], length, Path(folder))
