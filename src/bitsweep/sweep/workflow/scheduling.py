"""Where Snakemake runs the jobs, and that on one machine nothing runs beside a timing."""

from collections.abc import Collection
from typing import Any

from bitsweep.sweep.submit import cancel_program
from bitsweep.sweep.workflow.job import TIMED


def is_on_cluster(workflow: Any) -> bool:
    """Known only once the Snakefile has been read. `--jobs` does not tell: it is local too."""
    if workflow.dryrun:
        # The executor has been replaced by then, and this is the mark that a remote one leaves.
        return bool(workflow.resource_settings.nodes and workflow.execution_settings.use_threads)
    return bool(workflow.remote_exec or workflow.non_local_exec)


def cancel_jobs_when_interrupted(workflow: Any) -> None:
    """The generic executor's profile cannot name the program, as it suits several schedulers."""
    settings = workflow.executor_settings
    if getattr(settings, "submit_cmd", None) and not settings.cancel_cmd:
        settings.cancel_cmd = cancel_program(settings.submit_cmd)


def run_timed_jobs_alone() -> None:
    """Asking for every core is not enough: `--jobs`, `--set-threads` and others all undo it."""
    from snakemake.scheduling.job_scheduler import JobScheduler

    create, select = JobScheduler.__init__, JobScheduler.job_selector

    def __init__(self: Any, workflow: Any, *arguments: Any, **named: Any) -> None:
        create(self, workflow, *arguments, **named)
        if workflow.local_exec and not workflow.dryrun:
            # Given `--jobs`, Snakemake stops counting cores, even on one machine.
            self.global_resources["_cores"] = self.resources["_cores"] = workflow.cores

    def job_selector(self: Any, jobs: Collection[Any]) -> Any:
        allowed = _may_start(jobs, self.running) if self.workflow.local_exec else jobs
        return select(self, allowed) if allowed else []

    JobScheduler.__init__, JobScheduler.job_selector = __init__, job_selector


def _may_start(ready: Collection[Any], running: Collection[Any]) -> set[Any]:
    """Timed jobs follow each other, so that what they lead to can then run side by side."""
    if any(map(_is_timed, running)):
        return set()
    first = max(ready, key=lambda job: (job.priority, _is_timed(job), -job.jobid))
    if _is_timed(first) and not running:
        return {first}
    return {job for job in ready if not _is_timed(job)}


def _is_timed(job: Any) -> bool:
    return not job.is_group() and TIMED in job.rule.resources
