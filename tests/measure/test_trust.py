"""Disturbed timings, hung kernels, other nodes and records that are written at once."""

import itertools
import multiprocessing
import subprocess
import sys

import pytest

from bitsweep.measure import timing
from bitsweep.measure.settings import Latency
from bitsweep.results.target import ProbedTarget
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import logged_cause
from bitsweep.targets.hardware import describe_hardware
from bitsweep.tuning.records import TuningRecord
from helpers.records import cpu_store, direct

LEAST = Latency(rounds=5, seconds=0)
STEP = """
import ctypes, sys
from types import SimpleNamespace
from bitsweep.sweep.workflow.job import job
from bitsweep.support.watchdog import time_limit
step = SimpleNamespace(log=["step.log"], input={}, output={}, params=None, resources={})
step.config, step.rule = {"timeout": 0.2}, "step"
with job(step), time_limit():
    exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("noisy_rounds", "attempts", "is_marked"), [(0, 1, False), (5, 2, False), (99, 3, True)]
)
def test_a_wide_spread_is_repeated_and_marked_if_it_stays(noisy_rounds, attempts, is_marked):
    rounds = itertools.count()

    def timer(seconds):
        index = -1 if seconds else next(rounds)
        return [1 + index % 2 * (index < noisy_rounds)]

    [[result]] = timing.time_undisturbed([[timer]], LEAST)
    assert (result.attempts, bool(result.disturbed)) == (attempts, is_marked)


def test_a_busy_machine_is_noticed(monkeypatch):
    monkeypatch.setattr("bitsweep.measure.load._SHORTEST_LOAD_SECONDS", 0)
    monkeypatch.setattr("bitsweep.measure.load._foreign_seconds", itertools.count().__next__)
    [[result]] = timing.time_undisturbed([[lambda _: [1.0]]], LEAST, 2)
    assert "other processes" in result.disturbed


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("ctypes.PyDLL(None).sleep(60)", "a kernel hung"),
        ("ctypes.string_at(0)", "crashed (Segmentation fault)"),
        ("open('/dev/full', 'wb', 0).write(b'x')", "The disk is full"),
    ],
)
def test_a_step_that_hangs_crashes_or_fills_the_disk_says_so(tmp_path, code, cause):
    done = subprocess.run([sys.executable, "-c", STEP, code], cwd=tmp_path, timeout=50, check=False)
    assert done.returncode and cause in logged_cause(tmp_path / "step.log")


def test_a_finished_step_cleans_up_and_waits_for_no_thread(tmp_path):
    code = """
import tempfile, threading
kept = tempfile.TemporaryDirectory(dir=".")
threading.Thread(target=threading.Event().wait).start()
print("last words", end="")
"""
    subprocess.run([sys.executable, "-c", STEP, code], cwd=tmp_path, timeout=50, check=True)
    assert {path.name for path in tmp_path.iterdir()} == {"step.log", "step.seconds", ".snakemake"}
    assert (tmp_path / "step.log").read_text() == "last words"


def test_a_job_on_another_kind_of_node_is_not_timed():
    assert ProbedTarget(hardware=describe_hardware()).not_timed() is None
    elsewhere = describe_hardware().model_copy(update={"cpu_id": "another"})
    for ask in (
        ProbedTarget(hardware=elsewhere).not_timed,
        ProbedTarget(hardware=elsewhere, cpu_flags=["absent"]).why_not_runnable,
    ):
        with pytest.raises(BitsweepError, match=r"probed on .*another.*cluster\.constraint"):
            ask()


def append_records(folder, writer):
    store = cpu_store(folder, {"threads": 1})
    for index in range(30):
        store.append(TuningRecord(f"{writer}-{index}" * 2000, direct(), 1.0, direct(), 1.0))


def test_records_stay_whole_when_several_write_at_once(tmp_path):
    writers = [multiprocessing.Process(target=append_records, args=(tmp_path, i)) for i in range(4)]
    for act in ("start", "join"):
        for writer in writers:
            getattr(writer, act)()
    assert len(cpu_store(tmp_path, {"threads": 1}).all) == 120
    assert len(next(tmp_path.glob("*.jsonl")).read_text().splitlines()) == 121
