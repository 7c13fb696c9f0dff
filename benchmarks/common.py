"""What the benchmarks share: building the files that they need, through the workflow."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.data.settings import Split
from bitsweep.models.dynamic_shapes import GivenShapes
from bitsweep.models.export import export_model
from bitsweep.models.settings import Model
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow import paths
from bitsweep.tasks.preprocess import draw_inputs


def build(overrides: Sequence[str], files: Iterable[str]) -> None:
    """Only these files and what leads to them, unless they are up to date."""
    command = [sys.executable, "-m", "bitsweep", "run", *overrides, "--", *sorted(set(files))]
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        raise SystemExit("A file could not be built; the cause is above.")


def sample_inputs(row: Row) -> list[np.ndarray]:
    return next(Inputs.read(Path(row.path(paths.CHECK.output))).batches(row.batch))[0]


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def export_checked(model: Model, shapes: GivenShapes, onnx_path: Path, info_path: Path) -> None:
    export_model(
        model, shapes, partial(draw_inputs, Split(name="check", count=4), {}), onnx_path, info_path
    )
