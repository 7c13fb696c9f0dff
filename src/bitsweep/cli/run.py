"""bitsweep run."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from argparse import Namespace
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from bitsweep.report.finish import finish
from bitsweep.support.errors import DISK_FULL, BitsweepError, ConfigError, missing_extra
from bitsweep.support.files import fingerprint, installed_version
from bitsweep.support.watchdog import die_with_parent
from bitsweep.sweep.config.config_files import bundle_root
from bitsweep.sweep.config.resolve import resolve_sweep, warn_of_unused_file
from bitsweep.sweep.config.schema import Sweep
from bitsweep.sweep.workflow import paths
from bitsweep.sweep.workflow.freeze import freeze

_PLUGINS = {"slurm": "slurm", "lsf": "lsf", "cluster": "cluster-generic"}
"""By profile, its Snakemake executor."""
_NEARLY_FULL_BYTES = 2**16


def main(options: Namespace) -> int:
    sweep = resolve_sweep(options.overrides, warn_of_unused_file)
    before = fingerprint(Path(paths.REPORT))
    if run_workflow(sweep, options.for_snakemake):
        return 1
    if not options.for_snakemake and fingerprint(Path(paths.REPORT)) == before:
        # With nothing to do, Snakemake calls no handler, so nobody has shown the table.
        return int(not finish(sweep, ()))
    return 0


def run_workflow(sweep: Sweep, for_snakemake: Sequence[str]) -> int:
    given = [
        word
        for each in for_snakemake
        for word in (each.split("=", 1) if each.startswith("--profile=") else [each])
    ]
    words = [
        _profile(word) if before == "--profile" else word for before, word in pairwise(["", *given])
    ]
    command = [sys.executable, "-m", "snakemake", *words, "--snakefile"]
    command += [str(bundle_root() / "Snakefile"), "--config", f"frozen={freeze(sweep)}"]
    # A profile's commands must find this installation's Python, activated or not.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    interrupted = threading.Event()
    with subprocess.Popen(
        command, env={**os.environ, "PATH": path}, preexec_fn=die_with_parent
    ) as snakemake:
        # Ctrl-C reaches Snakemake directly, which stops its jobs and cleans up.
        signal.signal(signal.SIGINT, lambda *_: interrupted.set())
        signal.signal(signal.SIGTERM, lambda *_: snakemake.terminate())
    if snakemake.returncode and interrupted.is_set():
        raise KeyboardInterrupt
    if snakemake.returncode and shutil.disk_usage(paths.RESULTS).free < _NEARLY_FULL_BYTES:
        raise BitsweepError(DISK_FULL)
    return snakemake.returncode


def _profile(name: str) -> str:
    """A bundled profile, unless the user has a folder of that name."""
    bare = name.removeprefix("profiles/").rstrip("/")
    if bare not in _PLUGINS:
        return name
    if not installed_version(f"snakemake-executor-plugin-{_PLUGINS[bare]}"):
        raise ConfigError(str(missing_extra(bare, f"Sweeps under the {bare} profile")))
    own = (Path(name), Path("profiles", bare), bundle_root() / "profiles" / bare)
    return str(next(filter(Path.is_dir, own)))
