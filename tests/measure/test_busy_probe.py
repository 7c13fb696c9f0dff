"""Peaks that a busy machine gave are measured again, and no share of a roofline passes 100%."""

import itertools

import numpy as np
import pytest

from bitsweep.compiler.emit.build import compile_model
from bitsweep.measure.probe import probe
from bitsweep.measure.profile import profile_artifact, roofline
from bitsweep.results.compilation import Work
from bitsweep.results.measurements import Profile
from bitsweep.results.target import Peaks, ProbedTarget
from bitsweep.targets.settings import Target
from helpers.compiling import THREADS, pass_list
from helpers.data import export, inputs_for
from helpers.graphs import Builder

PEAKS = Peaks(
    operations_per_second={"fp32": 1e9}, bandwidth=[{"bytes": 1, "bytes_per_second": 1e9}]
)


def test_a_profile_does_not_keep_a_busy_probes_peaks(tmp_path, monkeypatch):
    def machine(rate, foreign_seconds):
        monkeypatch.setattr("bitsweep.measure.load._foreign_seconds", foreign_seconds)
        monkeypatch.setattr("bitsweep.measure.peaks._best_rates", lambda x, *_: [rate] * len(x))

    def profiled(rate):
        machine(rate, lambda: 0)
        profile_artifact(library, compiled, tmp_path / "check.json", target, out)
        peaks = Profile.read(out).peaks
        assert not peaks.disturbed and not Profile.read(out).notes
        return peaks.operations_per_second["fp32"], {x.bytes_per_second for x in peaks.bandwidth}

    monkeypatch.setattr("bitsweep.measure.profile._SECONDS", 0)
    monkeypatch.setattr("bitsweep.measure.load._SHORTEST_LOAD_SECONDS", 0)
    monkeypatch.setattr("bitsweep.measure.peaks._FOOTPRINTS", [2**16, 2**18])
    target, library, compiled, out = (tmp_path / n for n in ("t.json", "m.so", "c.json", "p.json"))
    machine(1e12, itertools.count(step=1000).__next__)
    probe(Target(cpu="host", threads=THREADS), target)
    assert "other processes" in ProbedTarget.read(target).peaks.disturbed
    g = Builder()
    path, info = export(g.model(g("MatMul", g.input([1, 16]), np.ones((16, 16)))), tmp_path)
    inputs_for(info, "check", count=1)
    compile_model(path, info, target, None, pass_list("O3"), 1, library, compiled)
    assert profiled(2e12) == (2e12, {2e12})

    # A virtual machine does not see its neighbours' load, but the kernels beat its peaks.
    machine(1.0, lambda: 0)
    probe(Target(cpu="host", threads=THREADS), target)
    assert profiled(2e12) == (2e12, {2e12})


@pytest.mark.parametrize(("seconds", "share"), [(2, 50), (0.9, 100), (1 / 2.05, None)])
@pytest.mark.parametrize(
    "work", [Work("", 10**9, 10**9, "fp32", 0, 8), Work("", 0, 0, "fp32", 10**9, 0)]
)
def test_no_share_passes_the_roofline(work, seconds, share):
    profile = roofline({"kernel": [seconds]}, {"kernel": work}, PEAKS)
    assert profile.roofline_share == profile.kernels[0].roofline_share == pytest.approx(share)
    assert bool(profile.notes) == (share is None)
