"""A text encoder's library for a range of lengths, against ONNX Runtime and a fixed-size library.

python benchmarks/ranges.py hf:google-bert/bert-base-uncased
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import export_checked, print_row

from bitsweep.compiler.emit.build import compile_model
from bitsweep.compiler.settings import PassPlan
from bitsweep.data.tokens import token_arrays
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.settings import Latency
from bitsweep.measure.together import time_in_turns
from bitsweep.models.settings import Model
from bitsweep.results.model import Export
from bitsweep.results.target import ProbedTarget
from bitsweep.support.numerics import relative_error
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.targets.cpu_features import resolve

LENGTHS, TIMED = (1, 2, 3, 7, 16, 33, 100, 128, 257, 512), 128


def compiled(
    source: str, length: int | str, folder: Path, plan: PassPlan, threads: int
) -> Artifact:
    files = folder / "model.onnx", folder / "model.json", folder / "target.json"
    export_checked(Model(source=source), {"input_ids": [1, length]}, *files[:2])
    ProbedTarget(llvm=resolve("host"), threads=threads).write(files[2])
    compile_model(*files, None, plan, 1, folder / "model.so", folder / "compile.json")
    return Artifact("tvm", folder / "model.so", 1)


def main(source: str, scratch: Path) -> None:
    sweep, lengths = resolve_sweep([]), {"open": f"1..{max(LENGTHS)}", "fixed": TIMED}
    ranged, fixed = (
        compiled(source, length, scratch / name, sweep.plan("O3"), sweep.threads)
        for name, length in lengths.items()
    )
    tensors, rng = Export.read(scratch / "open/model.json").model.inputs, np.random.default_rng(0)

    def text(length: int) -> list[np.ndarray]:
        return token_arrays(tensors, rng.integers(1000, 20000, length).tolist(), length=length)

    ours, theirs = time_in_turns(
        [ranged, fixed], text(TIMED), sweep.threads, Latency(rounds=20, seconds=4)
    )
    print_row(f"speed at {TIMED} against the fixed size", ours.speedup_over(theirs))
    library = ranged.open(sweep.threads)
    reference = Artifact("onnxruntime", scratch / "open/model.onnx", 1).open(sweep.threads)
    for inputs in map(text, LENGTHS):
        error = relative_error(library.run(inputs), reference.run(inputs))
        print_row(f"error against ONNX Runtime at {inputs[0].size}", f"{error:.1e}")
    try:
        library.run(text(max(LENGTHS) + 1))
    except ValueError as refusal:
        print_row("one token more", refusal)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
