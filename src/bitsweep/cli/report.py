"""bitsweep report: one report over the results of several sweeps."""

from argparse import Namespace
from dataclasses import replace

from bitsweep.report.history import read_summary
from bitsweep.report.page import write_report
from bitsweep.support.errors import BitsweepError, require_known
from bitsweep.support.owned_files import writing_set
from bitsweep.sweep.config.compose import validated
from bitsweep.tasks.settings import Limits


def main(options: Namespace) -> int:
    summaries = list(
        {summary.path.resolve(): summary for summary in map(read_summary, options.folders)}.values()
    )
    if (options.output / "summary.json").exists():
        raise BitsweepError(
            f"{options.output} holds a sweep's own report. Give --output another folder."
        )
    if options.model:
        models = {row.model for summary in summaries for row in summary.rows}
        require_known("--model", options.model, models)
        summaries = [
            replace(
                summary,
                rows=[row for row in summary.rows if row.model == options.model],
                earlier=[row for row in summary.earlier if row.model == options.model],
            )
            for summary in summaries
        ]
    limits = summaries[0].limits.model_dump()
    if options.accuracy_limit is not None:
        limits["accuracy_limit"] = options.accuracy_limit
    with writing_set(options.output, "report", "--output") as folder:
        write_report(summaries, folder, validated(Limits, limits, "--"))
    print(options.output / "report.html")
    return 0
