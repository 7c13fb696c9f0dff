"""The generic cluster profile, with stand-ins for Slurm's commands that only note their calls."""

import os
import signal

import pytest

from helpers.sweeps import SMALL, small_project, start, wait_until

pytestmark = pytest.mark.xdist_group("submission")
PROGRAMS = {
    "sbatch": 'echo "$*" >> submitted; echo Welcome; echo "$$;site"; echo $$ >> ids',
    "scancel": 'echo "$*" >> cancelled',
}
TARGETS = {"placed": "cluster: {partition: own, constraint: new}", "plain": ""}


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    folder = small_project(tmp_path_factory.mktemp("submission"))
    for name, text in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    (folder / "config/target").mkdir(parents=True)
    for name, text in TARGETS.items():
        (folder / f"config/target/{name}.yaml").write_text(f"cpu: host\n{text}")
    arguments = [*SMALL, "targets=[placed,plain]", "--"]
    arguments += [f"results/targets/{name}.json" for name in TARGETS]
    arguments += ["--profile", "cluster", "--default-resources", "slurm_partition=usual"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        process = start(folder, *arguments)
    try:
        log = folder / "output.log"
        wait_until(lambda: log.read_text().count("Submitted job") == 2 or process.poll())
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130, log.read_text()
    finally:
        process.kill()
    return folder


def test_a_targets_partition_leaves_the_default_to_the_others(interrupted):
    placements = [
        [word for word in line.split() if word.startswith(("--partition", "--constraint"))]
        for line in (interrupted / "submitted").read_text().splitlines()
    ]
    assert sorted(placements) == [["--partition=own", "--constraint=new"], ["--partition=usual"]]


def test_ctrl_c_cancels_the_submitted_jobs(interrupted):
    ids, cancelled = ((interrupted / name).read_text().split() for name in ("ids", "cancelled"))
    assert len(ids) == 2 and sorted(cancelled) == sorted(ids)


@pytest.mark.parametrize(
    ("scheduler", "printed", "cancelling"),
    [
        ("lsf", "Job <41> is submitted to default queue <normal>.\n", "bkill 41"),
        ("pbs", "41.head-1.example\n", "qdel 41.head-1.example"),
        ("sge", "2 jobs are ahead of you\n41\n", "qdel 41"),
    ],
)
def test_other_schedulers_get_their_own_command_and_id(scheduler, printed, cancelling):
    from bitsweep.sweep.submit import cancel_program, job_id

    program = cancel_program(f"python -m bitsweep.sweep.submit --scheduler {scheduler} -A me")
    assert f"{program} {job_id(scheduler, printed)}" == cancelling
    assert cancel_program("my-own-submit") is None
