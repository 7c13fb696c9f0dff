"""Makes a model's steps wait for those that find a user's mistake, without depending on them.

An input would run them again whenever such a step runs. With `ancient`, Snakemake would instead
overlook their own changes.
"""

from collections import defaultdict
from typing import Any

from bitsweep.sweep.workflow import paths

_GATES = {paths.TRY_TASK.name}


def run_gates_first(dag: Any) -> None:
    """Once the jobs that are due are known. If a gate fails, its model's others never start."""
    by_model = defaultdict(list)
    for job in dag.needrun_jobs():
        by_model[job.wildcards.get("model")].append(job)
    for jobs in by_model.values():
        gates = [job for job in jobs if job.rule.name in _GATES]
        earlier = set(dag.bfs(dag.dependencies, *gates))
        for gate in gates:
            for job in jobs:
                if job not in earlier and job not in dag.depending[gate] and job.group is None:
                    _add_edge(dag, gate, job)


def _add_edge(dag: Any, first: Any, second: Any) -> None:
    dag.depending[first][second] = set()
    dag.dependencies[second][first] = set()
    dag._n_until_ready[second] += 1
    dag.ready_jobs.discard(second)
