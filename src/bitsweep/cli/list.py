"""bitsweep list: what a sweep here can name."""

from argparse import Namespace
from pathlib import Path

from bitsweep.cli.arguments import LISTED
from bitsweep.compiler.settings import FIXED_PLACES, PLACES
from bitsweep.support.errors import ConfigError
from bitsweep.support.tables import format_table
from bitsweep.sweep.config.config_files import bundle_root, config_files, read_config_file
from bitsweep.sweep.config.pass_lists import tvm_passes


def main(options: Namespace) -> int:
    for kind in [options.kind] if options.kind else LISTED:
        group = "pass_list" if kind == "passes" else kind.removesuffix("s")
        folders = (root / "config" / group for root in (bundle_root(), Path()))
        files = {name: file for folder in folders for name, file in config_files(folder).items()}
        headings = [kind.upper(), *["SOURCE"] * (group == "model"), ""]
        rows = ([name, *_about(files[name]), ""][: len(headings)] for name in sorted(files))
        print(format_table(headings, rows), end="\n\n")
        if kind == "passes":
            fixed = dict.fromkeys(FIXED_PLACES, "a fixed place: ")
            places = ((name, fixed.get(name, "") + about) for name, about in PLACES.items())
            print(format_table(("INSIDE A PASS LIST", ""), places), end="\n\n")
    if options.kind == "passes":
        print("TVM'S PASSES\n" + "\n".join(tvm_passes()))
    return 0


def _about(files: list[Path]) -> list[str]:
    """A model's source, and the comment that it starts with."""
    try:
        lines = read_config_file(files).splitlines()
    except ConfigError as error:
        return [str(error)]
    source = [line.partition(":")[2].strip() for line in lines if line.startswith("source:")]
    comment = [line.lstrip("# ") for line in lines[:1] if line.startswith("#")]
    return ["".join(source), *comment] if files[0].parent.name == "model" else comment
