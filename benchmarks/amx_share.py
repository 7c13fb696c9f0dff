"""The share of a model's multiply-adds in layers whose machine code holds AMX's products.

    python benchmarks/amx_share.py [OVERRIDE...]

It compiles ResNet-50 and BERT-base for the target `amx`, on any x86 machine, and runs nothing.
It fails if a share is under 90%.
"""

import argparse
from pathlib import Path

from common import build, print_row
from seeded_models import LITTLE_DATA, enter_project

from bitsweep.results.compilation import Compilation
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow import paths
from bitsweep.targets.machine_code import assembly, telling_instructions

_LEAST_SHARE = 90
_DEFAULTS = "models=[seeded-resnet50,seeded-bert-base]", "precisions=[int8,bf16]", *LITTLE_DATA


def share_on_tiles(row: Row) -> float:
    compiled = Compilation.read(Path(row.path(paths.COMPILE_RESULT)))
    code = assembly(Path(row.artifact_file()), compiled.settings["linker"], compiled.functions)
    on_tiles = {
        name
        for name, text in code.items()
        if any(instruction.startswith("tdp") for instruction in telling_instructions(text))
    }
    total = sum(layer.multiply_adds for layer in compiled.operators if layer.function in on_tiles)
    return 100 * total / compiled.multiply_adds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--folder", type=Path, default=Path("results/server"))
    arguments = parser.parse_intermixed_args()
    enter_project(arguments.folder, {})
    overrides = [*_DEFAULTS, *arguments.overrides, "targets=[amx]", "baselines=[]"]
    rows = [row for row in resolve_sweep(overrides).rows() if not row.is_baseline]
    build(overrides, (row.artifact_file() for row in rows))
    print_row("model", "batch", "precision", "multiply-adds on tiles, %")
    print_row(*["---"] * 4)
    shares = [share_on_tiles(row) for row in rows]
    for row, share in zip(rows, shares, strict=True):
        print_row(row.model, row.batch, row.precision, share)
    if min(shares) < _LEAST_SHARE:
        raise SystemExit(f"A share is under {_LEAST_SHARE}%.")


if __name__ == "__main__":
    main()
