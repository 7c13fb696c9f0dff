"""Exports runs, and sets each shared library against its model.so, in alternating rounds.

python benchmarks/shipping.py results/runs/resnet50/host/int8/O3/b1
"""

from __future__ import annotations

import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import print_row

from bitsweep.cli import main as bitsweep
from bitsweep.data.inputs import Inputs
from bitsweep.measure.artifact import Artifact
from bitsweep.results.library import read_info

ROUNDS, SECONDS, ALIGNMENT = 15, 0.15, 64
SETTLING_SECONDS = 0.02
"""The other pool's threads spin for a moment."""


def median_ms(call: Callable[[], object]) -> float:
    time.sleep(SETTLING_SECONDS)
    times = [time.perf_counter()]
    while len(times) < 3 or times[-1] < times[0] + SECONDS:
        call()
        times.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(times)))


def pointers(arrays: list[np.ndarray]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(arrays))(*(each.ctypes.data for each in arrays))


def aligned(array: np.ndarray) -> np.ndarray:
    """Zeros like it, placed so that the library need not copy them."""
    room = np.zeros(array.nbytes + ALIGNMENT, np.uint8)
    own = room[-room.ctypes.data % ALIGNMENT :][: array.nbytes]
    return own.view(array.dtype).reshape(array.shape)


def runtime_kb(archive: Path) -> float:
    """The code of all that is not a kernel."""
    lines = subprocess.check_output(["size", "-A", archive], text=True).split("\n\n")[0].split("\n")
    return sum(int(line.split()[1]) for line in lines if line.startswith(".text")) / 1000


def measure(run: Path, folder: Path, name: str) -> None:
    if bitsweep(["export", str(run), "-o", str(folder), "--name", name]):
        raise SystemExit(1)
    subprocess.run(["make", "--silent", "-C", folder, "check"], stdout=sys.stderr, check=True)
    info, model = read_info(run / "model.so"), run.parts[-5]
    drawn = Inputs.read(run.parents[5] / "data" / model / "check.json").at_optimal_shapes()
    inputs, _ = next(drawn.batches(info.batch))
    original = Artifact("tvm", run / "model.so", info.batch).open(info.target.threads)
    expected = original.run(inputs)
    outputs, started = list(map(aligned, expected)), time.perf_counter()
    library = ctypes.CDLL(str(folder / f"lib{name}.so"))
    (create := library[f"{name}_create"]).restype = ctypes.c_void_p
    session = ctypes.c_void_p(create(0))
    ready, call = time.perf_counter(), library[f"{name}_run"]
    arguments = session, pointers(inputs), pointers(outputs)
    is_same = not call(*arguments)
    first = time.perf_counter()
    is_same &= all(a.tobytes() == b.tobytes() for a, b in zip(outputs, expected, strict=True))
    calls = lambda: call(*arguments), lambda: original.run(inputs)
    ours, theirs = np.transpose([list(map(median_ms, calls)) for _ in range(ROUNDS)])
    print_row(
        *(model, run.parts[-3], is_same, 1000 * (ready - started), 1000 * (first - ready)),
        *(
            float(np.median(ours)),
            float(np.median(theirs / ours)),
            runtime_kb(folder / f"lib{name}.a"),
        ),
    )


if __name__ == "__main__":
    print_row(
        "model",
        "precision",
        "same bits",
        "ms to be ready",
        "first run",
        "later runs",
        "speed against model.so",
        "kB of runtime code",
    )
    for index, each in enumerate(sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(each).resolve(), Path(scratch), f"model{index}")
