"""bitsweep compile: one combination, built and checked but not measured."""

import shutil
from argparse import Namespace
from pathlib import Path

from bitsweep.cli.workflow import run_workflow
from bitsweep.report.summary import failed_step
from bitsweep.results.measurements import Verification
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.support.owned_files import require_replaceable, writing_owned
from bitsweep.sweep.config.overrides import quoted
from bitsweep.sweep.config.resolve import resolve_sweep, warn_of_unused_file
from bitsweep.sweep.workflow import paths


def main(options: Namespace) -> int:
    axes = options.model, options.target, options.precision, options.passes
    keys = "models", "targets", "precisions", "passes"
    overrides = [f"{key}=[{quoted(name)}]" for key, name in zip(keys, axes, strict=True)]
    overrides += [f"batches=[{options.batch}]", "baselines=[]"]
    sweep = resolve_sweep([*overrides, *options.overrides], warn_of_unused_file)
    # A list with a user's kernel brings its base into a sweep, but only to be timed against.
    base = sweep.bases.get(options.passes) if options.passes in sweep.axes.passes else None
    rows = [row for row in sweep.rows() if row.passes != base]
    # With float_layers, the precision that it changes is not wanted beside it.
    changed = {row.float_layers.precision for row in rows if row.float_layers}
    row, *others = (candidate for candidate in rows if candidate.precision not in changed)
    if others or row.unsupported:
        raise ConfigError(
            row.unsupported or "compile builds one combination. Use `bitsweep run` for several."
        )
    wanted = row.results()[: row.results().index(row.path(paths.VERIFY.output)) + 1]
    library, copy = Path(row.artifact_file()), options.output
    if copy:
        copy = copy / library.name if copy.is_dir() else copy
        require_replaceable([copy], "--output")
    outcome = run_workflow(sweep, [*wanted, *options.for_snakemake], options.verbose)
    print(outcome.printed, end="")
    if outcome.status:
        raise BitsweepError(
            failed_step(row) or "The workflow was stopped. Run the same command again."
        )
    checked = Path(wanted[-1])
    if not checked.exists():
        return 0
    if copy:
        # The sweep may have taken hours.
        require_replaceable([copy], "--output")
        with writing_owned(copy) as partial:
            shutil.copy(library, partial)
    result = Verification.read(checked)
    is_ok = result.status == "ok"
    verdict = "checked against ONNX Runtime" if is_ok else f"not checked, because {result.reason}"
    print(f"{copy or library} ({verdict})")
    return 0
