"""bitsweep list: what a sweep here can name."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from bitsweep.commands.printing import print_rows
from bitsweep.compiler.pass_names import FIXED_PLACES, PLACES
from bitsweep.errors import ConfigError
from bitsweep.sweep.bundle import bundle_root
from bitsweep.sweep.config_files import config_files, read_config_file
from bitsweep.sweep.pass_lists import tvm_passes

_FOLDERS = {
    "models": "model",
    "targets": "target",
    "precisions": "precision",
    "passes": "pass_list",
    "experiments": "experiment",
    "datasets": "dataset",
}


def main(options: Namespace) -> int:
    for kind in [options.kind] if options.kind else _FOLDERS:
        folders = (root / "config" / _FOLDERS[kind] for root in (bundle_root(), Path()))
        files = {name: each for folder in folders for name, each in config_files(folder).items()}
        print_rows((kind.upper(), ""), ((name, _about(files[name])) for name in sorted(files)))
        print()
        if kind == "passes":
            own = (
                (name, ("a fixed place: " if name in FIXED_PLACES else "") + about)
                for name, about in PLACES.items()
            )
            print_rows(("INSIDE A PASS LIST", ""), own)
            print()
    if options.kind == "passes":
        print("TVM'S PASSES\n" + "\n".join(tvm_passes()))
    return 0


def _about(files: list[Path]) -> str:
    """A model's source, and the comment that it starts with."""
    try:
        lines = read_config_file(files).splitlines()
    except ConfigError as error:
        return str(error)
    source = [line.partition(":")[2].strip() for line in lines if line.startswith("source:")]
    comment = [line.lstrip("# ") for line in lines[:1] if line.startswith("#")]
    return "  ".join(source + comment if files[0].parent.name == "model" else comment)
