"""The submit command of profiles/cluster: hands one job script to Slurm, PBS, LSF or SGE.

python -m bitsweep.sweep.submit [--scheduler NAME] [THE SCHEDULER'S OWN OPTIONS] SCRIPT
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from snakemake.utils import read_job_properties

from bitsweep.sweep.workflow.paths import RESULTS

_LOGS = f"{RESULTS}/logs/cluster"
_TELLTALES = {"slurm": "sbatch", "lsf": "bsub", "sge": "qconf", "pbs": "qsub"}
_CANCELLERS = {"slurm": "scancel", "lsf": "bkill", "sge": "qdel", "pbs": "qdel"}
_MODULE = "bitsweep.sweep.submit"


_OPTIONS = {
    "slurm": """sbatch --parsable --output={logs}/%j.log --mem={memory} --time={minutes}
        | --exclusive{alone} | --cpus-per-task={shared} | --partition={queue}
        | --constraint={feature} | --gres=gpu:{gpus}""",
    "pbs": """qsub -V -j oe -o {logs} -l select=1:ncpus={threads}:mem={memory}mb{chunk}
        -l walltime={clock} | -l place=exclhost{alone} | -q {queue}""",
    "lsf": """bsub -o {logs}/%J.log -n {threads} -W {minutes}
        -R 'span[hosts=1] rusage[mem={memory}MB]{select}'
        | -x{alone} | -q {queue} | -gpu num={gpus}""",
    "sge": """qsub -terse -V -cwd -j y -o {logs} -l h_rt={clock},mem_free={memory}M
        | -pe smp {several} | -l exclusive=true{alone} | -q {queue} | -l {feature}
        | -l gpu={gpus}""",
}
"""An option between bars is left out if the job has no value for it."""


def submit_command(scheduler: str, threads: int, resources: Mapping[str, Any]) -> list[str]:
    minutes, feature = resources.get("runtime", 60), resources.get("constraint")
    gpus = str(resources.get("gres") or "").rpartition(":")[2]
    queue, extra = resources.get("slurm_partition"), resources.get("slurm_extra", "")
    given = {"queue": queue, "feature": feature, "gpus": gpus, "several": threads > 1 and threads}
    values = {name: value for name, value in given.items() if value}
    values |= {"alone": ""} if "--exclusive" in extra else {"shared": threads}
    values |= {"logs": _LOGS, "threads": threads, "memory": resources.get("mem_mb", 2000)}
    values |= {"minutes": minutes, "clock": f"{minutes // 60}:{minutes % 60:02}:00"}
    values["chunk"] = "".join(
        f":{resource}" for resource in (gpus and f"ngpus={gpus}", feature) if resource
    )
    values["select"] = f" select[{feature}]" if feature else ""
    words = []
    for option in _OPTIONS[scheduler].split("|"):
        with suppress(KeyError):
            words += [word.format_map(values) for word in shlex.split(option)]
    return words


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
    options, further = parser.parse_known_args(words)
    return options.scheduler, further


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
