"""The cluster profiles, with stand-ins for the schedulers' commands that only note their calls."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from helpers.sweeps import SMALL, small_project, start, wait_until

pytestmark = pytest.mark.xdist_group("submission")
PROGRAMS = {
    "sbatch": 'echo "$*" >> submitted; echo Welcome; echo "$$;site"; echo $$ >> ids',
    "scancel": 'echo "$*" >> cancelled',
}
TARGETS = {"placed": "cluster: {partition: own, constraint: new}", "plain": ""}


def submit_and_interrupt(folder, profile, programs, queue, submitted):
    """Each of two targets gets its probe submitted."""
    small_project(folder)
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    (folder / "config/target").mkdir(parents=True)
    for name, text in TARGETS.items():
        (folder / f"config/target/{name}.yaml").write_text(f"cpu: host\n{text}")
    arguments = [*SMALL, "targets=[placed,plain]", "--"]
    arguments += [f"results/targets/{name}.json" for name in TARGETS]
    arguments += ["--profile", profile, "--default-resources", f"{queue}=usual"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        process = start(folder, *arguments)
    try:
        log = folder / "output.log"
        wait_until(lambda: log.read_text().count(submitted) == 2 or process.poll())
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130, log.read_text()
    finally:
        process.kill()
    return folder


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """Under the profile as the first release's `init` wrote it."""
    folder = tmp_path_factory.mktemp("submission")
    shutil.copytree(
        Path(__file__).parents[1] / "stored/format-1/project/profiles", folder / "profiles"
    )
    return submit_and_interrupt(folder, "cluster", PROGRAMS, "slurm_partition", "Submitted job")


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


LSF = {
    "bsub": 'echo "$*" | tr "\\n" " " >> submitted; echo >> submitted; echo "Job <$$> is queued"',
    "bkill": 'echo "$*" >> cancelled',
    "badmin": "echo; echo Configuration; echo LSB_SHAREDIR = .; echo LSF_CONFDIR = .",
    "lsclusters": "echo CLUSTER_NAME; echo site",
    **dict.fromkeys(["bjobs", "bhist"], "true"),
}


def test_lsfs_executor_gets_the_placement_and_a_whole_node(tmp_path):
    (settings := tmp_path / "lsbatch/site/configdir").mkdir(parents=True)
    (settings / "lsb.params").touch()
    submit_and_interrupt(tmp_path, "lsf", LSF, "lsf_queue", "has been submitted with")
    calls = (tmp_path / "submitted").read_text().splitlines()
    placed, plain = (next(c for c in calls if f"-q {q} " in c) for q in ("own", "usual"))
    assert " -x -R select[new] " in placed and " -x " in plain and "select[" not in plain
    assert len((tmp_path / "cancelled").read_text().split()) == 2
