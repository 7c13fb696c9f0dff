"""What each step asks of a cluster: memory and time by the model, and the target's nodes."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from bitsweep.sweep import paths
from bitsweep.sweep.schema import Sweep

_BASE_MB, _BASE_MINUTES = 2000, 10
_UNKNOWN_MODEL_MB = 500
_MEMORY_FOR_EACH_MB = {
    "export": 12,
    "quantize": 20,
    "tune": 20,
    "compile": 15,
    "run": 6,
    "light": 0,
}
_MINUTES_FOR_EACH_MB = {
    "export": 0.05,
    "quantize": 0.3,
    "tune": 0.1,
    "compile": 0.1,
    "run": 0.1,
    "light": 0,
}
_ACTIVATION_MB = 50
_BYTES_FOR_EACH_INPUT = 100
"""In a split's list, which is how its length is told without reading it."""
_INPUTS_IN_BASE_TIME = 2000


def cluster_resources(sweep: Sweep, kind: str, on_target: bool, is_timed: bool) -> dict[str, Any]:
    """Snakemake calls each function when the job's inputs exist. A retry doubles what it asks."""

    def model_mb(wildcards: Any) -> float:
        if not (name := wildcards.get("model")):
            return 0
        for path in (paths.EXPORT.output.format(model=name), sweep.model(name).source):
            if os.path.isfile(path):
                return os.path.getsize(path) / 1e6
        return _UNKNOWN_MODEL_MB

    def mem_mb(wildcards: Any, input: Any, attempt: int) -> int:
        own = _MEMORY_FOR_EACH_MB[kind] * model_mb(wildcards)
        return int(
            (_BASE_MB + own + _ACTIVATION_MB * int(wildcards.get("batch", 1))) * 2 ** (attempt - 1)
        )

    def runtime(wildcards: Any, input: Any, attempt: int) -> int:
        lists = [path for path in input if path.endswith("evaluation.json")]
        inputs = sum(map(os.path.getsize, lists)) / _BYTES_FOR_EACH_INPUT
        minutes = _BASE_MINUTES + _MINUTES_FOR_EACH_MB[kind] * model_mb(wildcards)
        minutes *= 1 + inputs / _INPUTS_IN_BASE_TIME
        searching = sweep.tuning.seconds if kind == "tune" else sweep.latency.seconds * 6 * is_timed
        return int((minutes + searching / 60) * 2 ** (attempt - 1))

    def placed(read: Callable[[Any], object]) -> Callable[[Any], object]:
        return lambda wildcards: read(sweep.target(wildcards.target).cluster)

    resources: dict[str, Any] = {"mem_mb": mem_mb, "runtime": runtime}
    placements = [sweep.target(name).cluster for name in sweep.axes.targets] if on_target else []
    # Even as None, a value would replace the default that the user's profile gives.
    if any(each.partition for each in placements):
        resources["slurm_partition"] = placed(lambda cluster: cluster.partition)
    if any(each.constraint for each in placements):
        resources["constraint"] = placed(lambda cluster: cluster.constraint)
    if any(each.gpus for each in placements):
        resources["gres"] = placed(lambda cluster: f"gpu:{cluster.gpus}" if cluster.gpus else None)
    if is_timed:
        # Without a count of CPUs, the job is given, and sees, all those of its node.
        resources |= {"slurm_extra": "--exclusive", "cpus_per_task": -1}
    return resources
