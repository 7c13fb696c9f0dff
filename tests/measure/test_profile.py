import numpy as np
import pytest

from bitsweep.compiler.emit.build import compile_model
from bitsweep.measure.probe import probe
from bitsweep.measure.profile import profile_artifact, roofline
from bitsweep.results.compilation import Work
from bitsweep.results.target import Peaks
from bitsweep.targets.settings import Target
from helpers.compiling import THREADS, pass_list
from helpers.data import export, inputs_for
from helpers.graphs import Builder
from helpers.stored import read_result

PEAKS = Peaks(
    operations_per_second={"fp32": 1e9, "int8": 4e9},
    bandwidth=[{"bytes": 1e3, "bytes_per_second": 1e9}, {"bytes": 1e6, "bytes_per_second": 1e8}],
)


def work(operations, needed, peak, activations, weights, **more):
    return Work("", int(operations), int(needed), peak, int(activations), int(weights), **more)


def test_only_our_own_kernels_rates_are_held_against_the_peak():
    functions = {"ours": work(9e9, 4e9, "int8", 0, 10), "estimated": work(9e9, 9e9, "fp32", 0, 0)}
    (note,) = roofline({"ours": [2, 0.5], "estimated": [1]}, functions, PEAKS).notes
    assert "ours ran faster than the int8 peak" in note
    assert not roofline({"ours": [2, 1], "estimated": [8]}, functions, PEAKS).notes


def test_the_roofline_is_the_slower_of_arithmetic_and_memory():
    functions = {
        "winograd": work(16e6, 4e6, "int8", 1e4, 0),
        "copy": work(0, 0, "fp32", 5e5, 0),
        "dense": work(1e5, 1e5, "fp32", 0, 6e5),
    }
    times = {"winograd": [0.002], "copy": [0.005], "dense": [0.008, 0.008], "library": [0.004]}
    profile = roofline(times, functions, PEAKS).model_dump()
    dense, copy, library, winograd = profile["kernels"]
    assert (winograd["bound"], winograd["roofline_share"]) == ("int8", pytest.approx(50))
    assert (copy["bound"], copy["roofline_share"]) == ("memory", pytest.approx(10))
    # Two layers' weights no longer fit the faster level, though one's would.
    assert (dense["bytes"], dense["roofline_share"]) == (1.2e6, pytest.approx(75))
    assert library["roofline_share"] is None
    assert profile["roofline_share"] == pytest.approx(100 * 13.5 / 27)


def test_weights_that_several_calls_share_count_once():
    shared = work(1e5, 1e5, "fp32", 0, 6e5, repeats=3)
    alone = roofline({"step": [0.001] * 4}, {"step": shared}, PEAKS)
    assert alone.roofline_share == pytest.approx(60)
    functions = {"step": shared, "other": work(0, 0, "fp32", 0, 6e5)}
    (step, _) = roofline({"step": [0.01] * 4, "other": [0.01]}, functions, PEAKS).kernels
    assert step.least_ms == pytest.approx(6 + 3 * 0.6)


def test_every_kernel_is_profiled_with_its_work(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsweep.measure.profile._SECONDS", 0)
    rng, g = np.random.default_rng(0), Builder()
    x = g.input([1, 32, 5, 6])
    for weights in rng.normal(size=(2, 32, 32, 1, 1))[[0, 1, 0]]:
        x = g("Conv", x, weights)
    onnx_path, info = export(g.model(g("Abs", x)), tmp_path)
    inputs_for(info, "check", count=1)
    target, library, compiled, out = (tmp_path / n for n in ("t.json", "m.so", "c.json", "p.json"))
    probe(Target(cpu="host", threads=THREADS), target)
    kinds = set(read_result(target)["peaks"]["operations_per_second"])
    optional = {"bf16", "int4", "int8 tiles", "bf16 tiles"}
    assert kinds - optional == {"fp32", "int16", "int8", "bit-serial"}
    compile_model(onnx_path, info, target, None, pass_list("O3"), 1, library, compiled)
    profile_artifact(library, compiled, tmp_path / "check.json", target, out)
    profile = read_result(out)
    kernels = {kernel["name"].rstrip("_"): kernel for kernel in profile["kernels"]}
    convolution, tensor_bytes = kernels.pop("conv1x1s1_32to32_5x6"), 4 * 32 * 30
    assert (convolution["calls"], convolution["operations"]) == (3, 3 * 2 * 32 * 32 * 30)
    assert read_result(compiled)["functions"][convolution["name"]]["repeats"] == 1
    assert convolution["bytes"] == pytest.approx(3 * (2 * tensor_bytes + 4 * 32 * 32), rel=0.01)
    assert [kernel["bytes"] for kernel in kernels.values()] == [2 * tensor_bytes] * 3
    assert profile["kernel_ms"] == pytest.approx(sum(each["ms"] for each in profile["kernels"]))
