"""Timings stop when they are known, and a model's rows share their rounds."""

import itertools
import os
from collections import Counter

import numpy as np
import onnx
import pytest

from bitsweep.measure import together
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.settings import Latency
from bitsweep.measure.timing import time_undisturbed
from bitsweep.measure.together import OtherRows, WaitingRow, time_against
from bitsweep.support.errors import BitsweepError
from helpers.graphs import Builder

ADAPTIVE = Latency(rounds=10, seconds=1.25, most_seconds=5)
BRIEF = Latency(rounds=2, seconds=0)
BATCHES = [[np.ones((1, 4), np.float32)]]


def timer_of(values, calls=None):
    """Each round takes the next value."""
    values = iter(values)

    def timer(seconds):
        is_round = seconds == ADAPTIVE.seconds / ADAPTIVE.rounds
        if is_round and calls is not None:
            calls[timer] += 1
        return [next(values) if is_round else 1.0]

    return timer


def test_each_row_is_timed_until_its_interval_is_narrow_or_its_time_is_up():
    calls = Counter()
    reference = timer_of(itertools.repeat(2.0), calls)
    steady = timer_of(itertools.repeat(1.0), calls)
    settling = timer_of(itertools.chain([0.9, 1.1] * 2, itertools.repeat(1.0)), calls)
    restless = timer_of(itertools.cycle([0.95, 1.05]), calls)
    pairs = time_undisturbed([[x, reference] for x in (steady, settling, restless)], ADAPTIVE)
    rounds = [[len(timing.rounds) for timing in pair] for pair in pairs]
    # From 11 rounds on, the interval leaves out the two lowest and the two highest.
    assert rounds == [[10, 10], [11, 11], [40, 40]]
    assert [calls[x] for x in (steady, settling, restless, reference)] == [10, 11, 40, 40]


def test_a_wide_speedup_gets_more_rounds_too():
    timers = [timer_of(itertools.repeat(1.0)), timer_of(itertools.cycle([0.95, 1.05]))]
    assert len(time_undisturbed([timers], ADAPTIVE)[0][0].rounds) == 40


def test_only_a_disturbed_row_is_timed_again():
    reference, steady = timer_of(itertools.repeat(2.0)), timer_of(itertools.repeat(1.0))
    wild = timer_of(itertools.cycle([1.0, 2.0]))
    pairs = time_undisturbed([[steady, reference], [wild, reference]], ADAPTIVE)
    assert [(row.attempts, bool(row.disturbed)) for row, _ in pairs] == [(1, False), (3, True)]


@pytest.fixture
def rows(tmp_path):
    def row(name):
        g, path = Builder(), tmp_path / f"{name}.onnx"
        onnx.save(g.model(g("Relu", g.input([1, 4]))), path)
        return WaitingRow(artifact=Artifact("onnxruntime", path, 1), handover=tmp_path / name)

    return list(map(row, ("reference", "first", "second", "broken")))


def test_one_job_times_the_waiting_rows_and_leaves_out_a_broken_one(rows, monkeypatch):
    reference, first, second, broken = rows
    broken.artifact.path.write_text("no model")
    others = OtherRows(handover=first.handover, waiting=(broken, reference, second))
    _, shared = time_against(reference.artifact, first.artifact, BATCHES, 1, BRIEF, others)
    assert not broken.handover.exists()

    monkeypatch.setattr(together, "Worker", None)
    for row in (reference, second):
        others = OtherRows(handover=row.handover)
        timing, paired = time_against(reference.artifact, row.artifact, BATCHES, 1, BRIEF, others)
        assert paired.rounds == shared.rounds and not row.handover.exists()
        assert (timing.rounds == shared.rounds) == (row is reference)


def test_a_runtime_that_hangs_is_ended(rows, monkeypatch):
    monkeypatch.setattr("bitsweep.support.watchdog._seconds", 0.2)
    hanging = rows[0].artifact
    hanging.path.unlink()
    os.mkfifo(hanging.path)
    with pytest.raises(BitsweepError, match="a kernel hung"):
        time_against(hanging, hanging, BATCHES, 1, BRIEF)


def test_rows_that_would_not_fit_in_memory_wait(rows):
    reference, first, small, large = rows
    os.truncate(large.artifact.path, 2**40)
    needed = [reference.artifact, first.artifact]
    assert together._fitting([small, large, reference], needed, BATCHES) == [small, reference]
