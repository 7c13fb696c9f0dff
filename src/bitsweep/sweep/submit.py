"""The submit command of profiles/cluster: hands one job script to Slurm, PBS, LSF or SGE.

python -m bitsweep.sweep.submit [--scheduler NAME] [THE SCHEDULER'S OWN OPTIONS] SCRIPT
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from snakemake.utils import read_job_properties

from bitsweep.sweep.paths import RESULTS

_LOGS = f"{RESULTS}/logs/cluster"
_TELLTALES = {"slurm": "sbatch", "lsf": "bsub", "sge": "qconf", "pbs": "qsub"}
_CANCELLERS = {"slurm": "scancel", "lsf": "bkill", "sge": "qdel", "pbs": "qdel"}
_MODULE = "bitsweep.sweep.submit"


def submit_command(scheduler: str, threads: int, resources: Mapping[str, Any]) -> list[str]:
    memory, minutes = resources.get("mem_mb", 2000), resources.get("runtime", 60)
    queue, feature = resources.get("slurm_partition"), resources.get("constraint")
    gpus, alone = (
        str(resources.get("gres") or "").rpartition(":")[2],
        "--exclusive" in resources.get("slurm_extra", ""),
    )
    clock = f"{minutes // 60}:{minutes % 60:02}:00"
    options: dict[tuple[str, ...], object]
    if scheduler == "slurm":
        options = {
            (
                "sbatch",
                "--parsable",
                f"--output={_LOGS}/%j.log",
                f"--mem={memory}",
                f"--time={minutes}",
            ): True,
            ("--exclusive",) if alone else (f"--cpus-per-task={threads}",): True,
            (f"--partition={queue}",): queue,
            (f"--constraint={feature}",): feature,
            (f"--gres=gpu:{gpus}",): gpus,
        }
    elif scheduler == "pbs":
        chunk = [
            "select=1",
            f"ncpus={threads}",
            f"mem={memory}mb",
            gpus and f"ngpus={gpus}",
            feature,
        ]
        options = {
            (
                "qsub",
                "-V",
                "-j",
                "oe",
                "-o",
                _LOGS,
                "-l",
                ":".join(filter(None, chunk)),
                "-l",
                f"walltime={clock}",
            ): True,
            ("-l", "place=exclhost"): alone,
            ("-q", str(queue)): queue,
        }
    elif scheduler == "lsf":
        options = {
            ("bsub", "-o", f"{_LOGS}/%J.log", "-n", str(threads), "-W", str(minutes)): True,
            (
                "-R",
                f"span[hosts=1] rusage[mem={memory}MB]"
                + (f" select[{feature}]" if feature else ""),
            ): True,
            ("-x",): alone,
            ("-q", str(queue)): queue,
            ("-gpu", f"num={gpus}"): gpus,
        }
    else:
        options = {
            (
                "qsub",
                "-terse",
                "-V",
                "-cwd",
                "-j",
                "y",
                "-o",
                _LOGS,
                "-l",
                f"h_rt={clock},mem_free={memory}M",
            ): True,
            ("-pe", "smp", str(threads)): threads > 1,
            ("-l", "exclusive=true"): alone,
            ("-q", str(queue)): queue,
            ("-l", str(feature)): feature,
            ("-l", f"gpu={gpus}"): gpus,
        }
    return [word for words, applies in options.items() if applies for word in words]


def cancel_program(submit: str) -> str | None:
    """What cancels the jobs of a profile's submit command, if that is this module."""
    words = shlex.split(submit)
    if _MODULE not in words:
        return None
    scheduler, _ = _parse(words[words.index(_MODULE) + 1 :])
    return _CANCELLERS[scheduler]


def job_id(scheduler: str, printed: str) -> str:
    """As the cancelling program takes it, without a site's banner or the cluster's name."""
    pattern = r"^Job <(\d+)>" if scheduler == "lsf" else r"^(\d[^;\s]*)(?:;\S+)?\s*$"
    return str([printed.strip(), *re.findall(pattern, printed, re.MULTILINE)][-1])


def _parse(words: Sequence[str]) -> tuple[str, list[str]]:
    found = next((name for name, program in _TELLTALES.items() if shutil.which(program)), None)
    parser = argparse.ArgumentParser(_MODULE, allow_abbrev=False)
    parser.add_argument("--scheduler", choices=_TELLTALES, default=found, required=not found)
    own, further = parser.parse_known_args(words)
    return own.scheduler, further


def main() -> int:
    scheduler, (*further, script) = _parse(sys.argv[1:])
    job = read_job_properties(script)
    os.makedirs(_LOGS, exist_ok=True)
    command = [*submit_command(scheduler, job["threads"], job["resources"]), *further, script]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(result.stdout if result.returncode else job_id(scheduler, result.stdout))
    return result.returncode


if __name__ == "__main__":
    sys.exit(main())
