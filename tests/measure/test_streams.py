"""Several sessions at once: where they run, and how they are counted."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from bitsweep.measure import streams
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.latency import measure_latency
from bitsweep.measure.settings import Latency
from bitsweep.measure.streams import Streams
from bitsweep.measure.timing import Timing
from bitsweep.results.measurements import Times
from bitsweep.targets import hardware
from bitsweep.targets.cpu_features import resolve
from bitsweep.targets.settings import Target
from helpers.data import export, inputs_for
from helpers.graphs import Builder
from helpers.stored import write_result
from helpers.topology import two_sockets  # noqa: F401
from helpers.verifying import Row

ONES = [np.ones((1, 64, 16, 16), np.float32)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    g = Builder()
    model = g.model(g("Relu", g.input(list(ONES[0].shape))))
    return export(model, tmp_path_factory.mktemp("streams"))


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, (16, 1)),
        ({"streams": 4}, (4, 4)),
        ({"streams": 32}, (1, 32)),
        ({"streams": "auto"}, (1, 16)),
        ({"streams": "auto", "threads": 5}, (5, 3)),
        ({"streams": 2, "threads": 3}, (3, 2)),
    ],
)
def test_what_a_target_does_not_state_fills_the_cores(stated, expected):
    assert Target(cpu="host", **stated).threads_and_streams(16) == expected


def test_streams_are_refused_where_they_would_not_be_timed():
    with pytest.raises(ValidationError, match="streams"):
        Target(cpu="host", streams=2, cuda="sm_90")


def test_streams_get_whole_cores_of_one_cache_or_node(two_sockets, monkeypatch):  # noqa: F811
    monkeypatch.setattr(hardware, "_CPUS", two_sockets / "sys/devices/system/cpu")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert hardware.core_groups(2, 3) == [set(range(0, 16, 2)), set(range(1, 16, 2))]
    assert hardware.core_groups(4, 2) == [{n, n + 2, n + 8, n + 10} for n in (0, 4, 1, 5)]
    assert hardware.core_groups(3, 3) == [set(range(16))] * 3


def test_all_streams_are_in_a_call_at_once(monkeypatch):
    together = threading.Barrier(3, timeout=20)

    class Meeting:
        """Its second call, the first that is timed, waits for those of the others."""

        def __init__(self, *_):
            self.calls = 0

        def run(self, _inputs):
            self.calls += 1
            if self.calls == 2:
                together.wait()

    monkeypatch.setattr(Artifact, "runner_class", lambda _: Meeting)
    allowed = os.sched_getaffinity(0)
    assert len(Streams(Artifact("tvm", Path(), 1), 1, 3, [ONES]).time(0)) == 3
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_each_stream_of_a_library_keeps_workers_on_its_own_cpus(files, monkeypatch):
    library = Row(files, files[0].parent).compile().library
    groups = [{cpu} for cpu in sorted(os.sched_getaffinity(0))[:2]]
    monkeypatch.setattr(streams, "core_groups", lambda *_: groups)
    artifact = Artifact("tvm", library, 1)
    artifact.runner_class()
    before = set(os.listdir("/proc/self/task"))
    (running := Streams(artifact, 3, 2, [ONES])).time(0.02)
    started = [
        os.sched_getaffinity(int(task)) for task in {*os.listdir("/proc/self/task")} - before
    ]
    assert running and sorted(started, key=min) == [groups[0]] * 3 + [groups[1]] * 3


def test_openvino_runs_in_its_own_mode_for_throughput(files):
    pytest.importorskip("bitsweep.baselines.openvino")
    running = Streams(Artifact("openvino", files[0], 1), 1, 2, [ONES])
    first, second = running._runners
    model = first._request.get_compiled_model()
    assert "THROUGHPUT" in str(model.get_property("PERFORMANCE_HINT"))
    assert model.get_property("NUM_STREAMS") == min(2, len(os.sched_getaffinity(0)))
    assert first._request is not second._request
    assert (first.run([-ONES[0]])[0] == 0).all() and (second.run(ONES)[0] == 1).all()


def test_throughput_and_speedup_count_the_time_that_streams_wait():
    waiting = Timing([], rounds=[[1, 1, 1, 5]], streams=2)
    steady = Timing([], rounds=[[1, 1, 1, 1]], streams=2)
    assert (waiting.calls_per_second, steady.calls_per_second) == (1000, 2000)
    assert waiting.speedup_over(steady) == 0.5
    assert Timing([], rounds=[[1, 1, 1, 5]]).calls_per_second == 1000


def test_the_step_times_a_targets_streams(files, tmp_path):
    inputs_for(files[1], "check", count=1)
    probed = {"llvm": resolve("host"), "threads": 1, "streams": 3}
    write_result(target := tmp_path / "target.json", {}, probed)
    artifact, check = Artifact("onnxruntime", files[0], 1), files[1].with_name("check.json")
    result = tmp_path / "latency.json"
    measure_latency(artifact, files[0], check, target, Latency(rounds=2, seconds=0), result)
    times = Times.read(result)
    assert (times.streams, times.samples_per_round) == (3, [3, 3])
    assert times.throughput == pytest.approx(3 * 1000 / times.mean_ms)
