"""Which rows a latency job may time beside its own.

Each row keeps its own job, so it is cached, forced and failed alone. The first job of a model to
run times the rows that are ready too, and hands their rounds over to their jobs.
"""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitsweep.sweep.config.schema import Sweep
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow import paths
from bitsweep.sweep.workflow.scheduling import is_on_cluster

_SHARED = "model", "target", "batch"


def rows_timed_together(workflow: Any, sweep: Sweep) -> Callable[..., dict[str, Any]]:
    """A param, which Snakemake evaluates again just before a job starts."""
    # No other run reads these rounds, and the next one removes those that were left.
    name = f".latency.{uuid.uuid4().hex}.partial.json"

    def handover(row: Row) -> str:
        return str(Path(row.path(paths.LATENCY.output)).with_name(name))

    def waiting(row: Row) -> dict[str, Any]:
        artifact = {"runtime": row.runner, "path": row.artifact_file(), "batch": row.batch}
        return {"artifact": artifact, "handover": handover(row)}

    # Snakemake reruns no job for a param that takes `resources`.
    def other_rows(wildcards: Any, resources: Any) -> dict[str, Any]:
        if workflow.dryrun or is_on_cluster(workflow):
            return {}
        ready = [
            job
            for job in workflow.dag.ready_jobs
            if job.rule.name == paths.LATENCY.name
            and all(job.wildcards[key] == wildcards[key] for key in _SHARED)
        ]
        ready.sort(key=lambda job: job.jobid)
        row = sweep.row_at(dict(wildcards.items()))
        others = [sweep.row_at(job.wildcards_dict) for job in ready]
        return {
            "handover": handover(row),
            "waiting": [waiting(other) for other in others if other != row],
        }

    return other_rows
