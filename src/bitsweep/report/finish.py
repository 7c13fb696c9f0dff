"""What happens when Snakemake ends."""

import sys
from collections.abc import Collection
from pathlib import Path

from bitsweep.report.history import keep_in_history, read_summary
from bitsweep.report.summary import collect, write_summary
from bitsweep.report.terminal import print_table
from bitsweep.support.errors import BitsweepError
from bitsweep.sweep.config.schema import Sweep
from bitsweep.sweep.workflow import paths


def finish(sweep: Sweep, unfinished: Collection[str]) -> bool:
    """Show the table, and tell whether no row failed.

    After a failure Snakemake skips the summary and report, so they are written here.
    """
    lines, results = collect(sweep.rows(), unfinished), Path(paths.RESULTS)
    is_whole = all(line.status != "failed" for line in lines)
    print_table(lines)
    try:
        if paths.SUMMARY in unfinished or not is_whole:
            # Without this output, the summary rule is due again, whatever the next sweep is.
            Path(paths.SUMMARY_MARK).unlink(missing_ok=True)
            write_summary(lines, sweep.model_dump(include={"report", "label", "command"}), results)
        if paths.REPORT in unfinished or not is_whole:
            from bitsweep.report.page import write_report

            write_report([read_summary(results)], results)
        if any(line.status != "failed" for line in lines):
            keep_in_history(sweep.model_dump_json(indent=1))
    except (OSError, BitsweepError) as error:
        print(
            f"bitsweep: the summary, report or history could not be written: {error}",
            file=sys.stderr,
        )
        return False
    return is_whole
