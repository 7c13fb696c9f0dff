"""A kernel's count of operations is held against the measured peak."""

import json

import numpy as np

from bitsweep.compiler.emit.build import compile_model
from bitsweep.measure.profile import profile_artifact
from bitsweep.results.target import Peaks
from bitsweep.targets.cpu_features import resolve
from helpers.compiling import THREADS, pass_list
from helpers.data import export, inputs_for
from helpers.graphs import Builder
from helpers.stored import read_result, write_result

PEAKS = {
    "operations_per_second": {"fp32": 1e13},
    "bandwidth": [{"bytes": 1e3, "bytes_per_second": 1e13}],
}


def test_a_wrong_count_of_operations_shows(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsweep.measure.profile._SECONDS", 0)
    monkeypatch.setattr("bitsweep.measure.profile.measure_arithmetic", lambda *_: {})
    monkeypatch.setattr("bitsweep.measure.profile.measure_peaks", lambda *_: Peaks(**PEAKS))
    g = Builder()
    path, info = export(g.model(g("MatMul", g.input([1, 16]), np.ones((16, 16)))), tmp_path)
    inputs_for(info, "check", count=1)
    target, library, compiled, out = (tmp_path / n for n in ("t.json", "m.so", "c.json", "p.json"))
    place = {"llvm": resolve("host"), "threads": THREADS, "cpu_flags": [], "peaks": PEAKS}
    write_result(target, {}, place)
    compile_model(path, info, target, None, pass_list("O3"), 1, library, compiled)

    def profile():
        profile_artifact(library, compiled, tmp_path / "check.json", target, out)
        return read_result(out)

    assert not profile().get("notes")
    record = read_result(compiled)
    name, work = next(each for each in record["functions"].items() if each[1]["weight_bytes"])
    work["needed_operations"] = 10**16
    compiled.write_text(json.dumps(record))
    wrong = profile()
    assert wrong["peaks"] is None and wrong["roofline_share"] is None
    assert name in wrong["notes"][0] and "fp32 peak" in wrong["notes"][0]
