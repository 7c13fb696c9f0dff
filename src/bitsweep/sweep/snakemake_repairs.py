"""What bitsweep needs of Snakemake and no setting gives. Each reaches into its internals."""

from __future__ import annotations

import logging
from typing import Any


def redo_outputs_without_a_record() -> None:
    """Snakemake would keep them under any settings, as it no longer knows those that made them."""
    from snakemake.persistence import PersistenceBase

    marked = PersistenceBase.incomplete

    async def incomplete(self: Any, job: Any) -> list[Any]:
        if self.has_metadata(job):
            return list(await marked(self, job))
        return [file for file in job.output if await file.exists()]

    PersistenceBase.incomplete = incomplete


def stop_limiting_the_job_rate(scheduler: Any) -> None:
    """The limiter leaves a timer behind each job. They add up to half a core beside the timings."""
    if scheduler.job_rate_limiter:
        scheduler.job_rate_limiter = None


def keep_quiet_about_an_unwritable_log() -> None:
    """On a full disk, every line of Snakemake's log would print a traceback."""
    logging.raiseExceptions = False
