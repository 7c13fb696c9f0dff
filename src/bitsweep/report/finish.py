"""What happens when Snakemake ends."""

import sys
from collections.abc import Collection
from pathlib import Path

from bitsweep.report.answer import answer
from bitsweep.report.groups import grouped, merged
from bitsweep.report.history import keep_in_history, read_summary
from bitsweep.report.summary import collect, write_summary
from bitsweep.report.terminal import print_answers, print_table
from bitsweep.support.errors import BitsweepError
from bitsweep.sweep.config.schema import Sweep
from bitsweep.sweep.workflow import paths
from bitsweep.sweep.workflow.provenance import RowKey, earlier_rows, record


def finish(sweep: Sweep, unfinished: Collection[str], key: RowKey | None = None) -> bool:
    """Show the table and the answers, and tell whether no row failed.

    After a failure Snakemake skips the summary and report, so they are written here. There is no
    `key` if Snakemake had nothing to do.
    """
    rows = sweep.rows()
    outcomes, results = collect(rows, unfinished), Path(paths.RESULTS)
    is_whole = all(outcome.status != "failed" for outcome in outcomes)
    print_table(outcomes)
    try:
        for row, outcome in zip(rows, outcomes, strict=True):
            if key and outcome.status == "ok":
                record(row, key(row))
        if paths.SUMMARY in unfinished or not is_whole:
            # Without this output, the summary rule is due again, whatever the next sweep is.
            Path(paths.SUMMARY_MARK).unlink(missing_ok=True)
            earlier = earlier_rows(sweep, key) if key else []
            write_summary(outcomes, sweep.summary_settings(), results, earlier, rows)
        summary = read_summary(results)
        print_answers([answer(group, summary.limits) for group in grouped(merged([summary]))])
        if paths.REPORT in unfinished or not is_whole:
            from bitsweep.report.page import write_report

            write_report([summary], results)
        if any(outcome.status != "failed" for outcome in outcomes):
            keep_in_history(sweep.model_dump_json(indent=1))
    except (OSError, BitsweepError) as error:
        print(
            f"bitsweep: the summary, report or history could not be written: {error}",
            file=sys.stderr,
        )
        return False
    return is_whole
