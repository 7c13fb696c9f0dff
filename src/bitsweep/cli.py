"""The `bitsweep` command: its arguments, and its exit status."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from bitsweep.errors import DISK_FULL, BitsweepError, ConfigError, is_disk_full

_RUN_HELP = """\
examples:
  bitsweep run models=[resnet18,resnet50] dataset.path=~/imagenet/val
  bitsweep run models=[my_model.onnx] precisions=[int8] passes=[O2,O3] batches=[1,8]
  bitsweep run experiment=ablation -- --dry-run
  bitsweep run experiment=full -- --profile slurm

Reads ./config over the bundled configuration and writes ./results.
Exit status: 0 if no row failed, 1 if one did, 2 for a bad configuration, 130 after Ctrl-C.
"""
_PREDICT_HELP = """\
examples:
  bitsweep predict model.so cat.jpg photos/
  bitsweep predict model.so inputs.npz --output outputs.npz
  bitsweep predict gpt2.so "The first stone bridge" --tokens 40
"""
_LISTED = ("models", "targets", "precisions", "passes", "experiments", "datasets")
_WORKFLOWS = ("run", "compile")
_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    own = list(sys.argv[1:] if arguments is None else arguments)
    cut = own.index("--") if "--" in own and own[0] in _WORKFLOWS else len(own)
    parser = _parser()
    options, rest = parser.parse_known_args(own[:cut])
    # argparse stops reading a list at the first option.
    if unknown := [
        each
        for each in rest
        if each.startswith("-") or options.command not in (*_WORKFLOWS, "predict")
    ]:
        hint = ". Put -- before Snakemake's options." * (options.command in _WORKFLOWS)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    getattr(options, "overrides", getattr(options, "inputs", [])).extend(rest)
    options.for_snakemake = own[cut + 1 :]
    try:
        return int(importlib.import_module(f"bitsweep.commands.{options.command}").main(options))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (BitsweepError, OSError) as error:
        print(f"bitsweep: {DISK_FULL if is_disk_full(error) else error}", file=sys.stderr)
        has_worked = options.command in _WORKFLOWS and not isinstance(error, ConfigError)
        return _FAILED if has_worked else _BAD_INPUT
    except KeyboardInterrupt:
        if options.command in _WORKFLOWS:
            print("bitsweep: interrupted. The same command carries on.", file=sys.stderr)
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bitsweep", description="Find the bit-width and passes that make a model fastest."
    )
    parser.add_argument("--version", action="version", version=metadata.version("bitsweep"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str, **more: Any) -> Any:
        formatter = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(
            name, help=about, description=about, formatter_class=formatter, **more
        ).add_argument

    add = command(
        "run",
        "run a sweep",
        usage="bitsweep run [KEY=VALUE ...] [-- SNAKEMAKE OPTIONS]",
        epilog=_RUN_HELP,
    )
    add("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")

    add = command("compile", "build and check one combination")
    add("model", metavar="MODEL", help="a name, LIBRARY:NAME, or an .onnx file")
    add(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="as for run, such as calibration.path=FOLDER",
    )
    for name, default in (
        ("precision", "fp32"),
        ("target", "host"),
        ("passes", "O3"),
        ("batch", 1),
    ):
        add(f"--{name}", default=default, type=type(default), help="default: %(default)s")
    add("-o", "--output", type=Path, help="copy the library here")

    add = command(
        "predict", "run a compiled library on images, an .npz or text", epilog=_PREDICT_HELP
    )
    add("library", type=Path, metavar="MODEL.so")
    add("inputs", nargs="+", metavar="INPUT")
    add("-o", "--output", type=Path, help="write the outputs to this .npz")
    add(
        "--tokens",
        type=_positive,
        default=32,
        help="the most tokens to generate (default: %(default)s)",
    )
    add(
        "--workloads",
        type=Path,
        metavar="CSV",
        help="write the sizes of the matrix products that ran",
    )

    add = command("inspect", "show a run's kernels, or those in a TorchInductor dump")
    add(
        "path",
        type=Path,
        metavar="PATH",
        help="a folder under results/runs/, or an ir_post_fusion.txt",
    )
    add("other", type=Path, nargs="?", metavar="OTHER", help="a second one, to set beside it")
    add("--kernel", metavar="NAME", help="print this kernel's code")
    add("--json", action="store_true", help="for scripts")

    add = command("report", "write one report over several sweeps")
    add(
        "folders",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="results or history folders, or sweeps' labels",
    )
    add("-o", "--output", type=Path, default=Path("report"), help="default: %(default)s")
    add("--accuracy-limit", type=float, metavar="SHARE", help="default: the first sweep's")
    add("--model", help="leave the other models out")

    add = command("compare", "list regressions, and exit with 1 if there is one")
    add("old", type=Path, metavar="OLD", help="a results or history folder, or a sweep's label")
    add("new", type=Path, metavar="NEW")
    add(
        "--tolerance",
        type=float,
        default=0.1,
        help="the share of speed that may be lost (default: %(default)s)",
    )

    command("list", "show the models, targets, precisions, passes and experiments")(
        "kind", nargs="?", choices=_LISTED
    )
    command("init", "copy the configuration here, to edit")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no positive whole number")
    return int(text)
