"""A Slurm cluster of one node on loopback, with everything it needs in one folder.

python tests/slurm_cluster.py COMMAND...   runs a command while the cluster is up
"""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "sinfo")
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MinJobAge=3600
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=64000 Features=plain
PartitionName=general Nodes=ALL Default=YES
PartitionName=timing Nodes=ALL
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _running(command, folder):
    with (folder / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def _wait_for(condition, folder):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            logs = (f"{path.name}:\n{path.read_text()[-1500:]}" for path in folder.glob("*.log"))
            raise RuntimeError("Slurm did not start.\n" + "\n".join(logs))
        time.sleep(0.2)


@contextmanager
def cluster():
    """Sets SLURM_CONF and PATH while it is up."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        host, key = socket.gethostname().partition(".")[0], folder / "munge.key"
        key.write_bytes(os.urandom(256))
        key.chmod(0o600)
        facts = {"user": getpass.getuser(), "cpus": len(os.sched_getaffinity(0))}
        config = _CONFIG.format(host=host, folder=folder, ports=[free_port(), free_port()], **facts)
        (folder / "slurm.conf").write_text(config)
        # Snakemake clears SLURM_CONF inside a job, where it goes on to call srun.
        (folder / "srun").write_text(
            f'#!/bin/sh\nSLURM_CONF={folder}/slurm.conf exec {shutil.which("srun")} "$@"\n'
        )
        (folder / "srun").chmod(0o755)
        settings = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{folder}:{os.environ['PATH']}"}
        stack.enter_context(mock.patch.dict(os.environ, settings))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(_running(munge, folder))
        _wait_for((folder / "munge.socket").exists, folder)
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", host]):
            stack.enter_context(_running(command, folder))
        stack.callback(subprocess.run, ["scancel", "--me"], check=False)
        _wait_for(lambda: "idle\n" in subprocess.getoutput("sinfo -h -o %T") + "\n", folder)
        yield


if __name__ == "__main__":
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        sys.exit(f"{missing[0]} is missing: apt install slurmctld slurmd slurm-client munge")
    with cluster():
        sys.exit(subprocess.run(sys.argv[1:], check=False).returncode)
