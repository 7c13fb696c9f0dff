"""bitsweep run."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from bitsweep.cli.workflow import run_workflow
from bitsweep.report.finish import finish
from bitsweep.report.history import read_summary
from bitsweep.support.files import fingerprint
from bitsweep.sweep.config.resolve import resolve_sweep, warn_of_unused_file
from bitsweep.sweep.config.schema import Sweep
from bitsweep.sweep.workflow import paths


def main(options: Namespace) -> int:
    sweep = resolve_sweep(options.overrides, warn_of_unused_file)
    return run_sweep(sweep, options.for_snakemake, options.verbose)


def run_sweep(sweep: Sweep, for_snakemake: Sequence[str] = (), is_verbose: bool = False) -> int:
    timings = [row.path(paths.LATENCY.output) for row in sweep.rows()]
    before = {file: fingerprint(Path(file)) for file in (paths.REPORT, *timings)}

    def is_new(file: str) -> bool:
        return fingerprint(Path(file)) != before[file]

    outcome = run_workflow(sweep, for_snakemake, is_verbose)
    if not (outcome.status or for_snakemake) and (again := [*filter(is_new, _slowed(sweep))]):
        print(f"The machine was slow for {len(again)} of the rows. Timing again.", file=sys.stderr)
        outcome = run_workflow(sweep, ["--forcerun", *again], is_verbose)
    print(outcome.printed, end="")
    if not (outcome.status or for_snakemake or is_new(paths.REPORT)):
        # With nothing to do, Snakemake calls no handler, so nobody has shown the table.
        return int(not finish(sweep, ()))
    return int(bool(outcome.status))


def _slowed(sweep: Sweep) -> list[str]:
    """That the machine was slow for a row shows only beside the others."""
    rows = read_summary(Path(paths.SUMMARY_JSON)).rows
    return [sweep.row_called(x).path(paths.LATENCY.output) for x in rows if x.is_slowed]
