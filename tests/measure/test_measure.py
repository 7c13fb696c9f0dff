from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from bitsweep.compiler.emit.build import compile_model
from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.latency import measure_latency
from bitsweep.measure.reference import predict_reference
from bitsweep.measure.settings import Latency
from bitsweep.measure.timing import Timing
from bitsweep.measure.together import time_in_turns
from bitsweep.measure.verify import verify
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from bitsweep.targets import cpu_features as probing
from helpers.compiling import THREADS, pass_list
from helpers.data import export, inputs_for, write_image, write_listed
from helpers.graphs import Builder, residual_network
from helpers.stored import read_result, write_result


def prepared(model, folder, images=None, batch=1):
    float_path, info = export(model, folder)
    inputs_for(info, path=images, count=None if images else 4)
    files = SimpleNamespace(
        float=float_path,
        inputs=folder / "evaluation.json",
        target=folder / "host.json",
        reference=folder / "reference.json",
        result=folder / "result.json",
        artifact=Artifact("tvm", folder / "model.so", batch),
    )
    target = {"llvm": probing.resolve("host"), "threads": THREADS, "cpu_flags": []}
    write_result(files.target, {}, target)
    library, passes = files.artifact.path, pass_list("O3")
    compile_model(float_path, info, files.target, None, passes, batch, library, folder / "c.json")
    predict_reference(float_path, files.inputs, 1, files.reference)
    return files


def accuracy_of(files):
    paths = files.float, files.inputs, files.reference, files.target
    measure_accuracy(files.artifact, *paths, THREADS, files.result)
    return read_result(files.result)


def constant_classifier(ranking, classes):
    """Answers the same ranking, best first, for every image."""
    g, bias = Builder(), np.zeros(classes)
    bias[ranking] = np.arange(len(ranking), 0, -1)
    pooled = g("Flatten", g("GlobalAveragePool", g.input(["N", 3, 8, 8])))
    return g.model(g("Gemm", pooled, np.full((3, classes), 1e-3), bias))


@pytest.mark.parametrize("background", [0, 1])
def test_hits_are_counted_with_the_last_short_batch(tmp_path, background):
    images = write_listed(tmp_path / "images", [7, 7, 701, 3, 999])
    model = constant_classifier(np.array([7, 0, 1, 2, 701, 3]) + background, 1000 + background)
    result = accuracy_of(prepared(model, tmp_path, images, batch=2))
    assert [result[key] for key in ("images", "top1", "top5", "agreement")] == [5, 40, 60, 100]
    assert len(set(result["scored"])) == 5


@pytest.mark.parametrize(
    "classes", [{"0": 0, "1": 1, "2": 2, "10": 10, "100": 100}, {"n01440764": 0, "n03888257": 701}]
)
def test_a_model_that_is_always_right_scores_100_in_any_class_folders(tmp_path, classes):
    """The model tells each class by the grey of its image."""
    greys, g = np.full(1000, 100.0), Builder()
    for place, (name, label) in enumerate(classes.items()):
        write_image(tmp_path / "images" / name / f"{place}.png", colour=(50 * place,) * 3)
        greys[label] = (50 * place / 255 - 0.485) / 0.229
    pooled = g("Flatten", g("GlobalAveragePool", g.input(["N", 3, 8, 8])))
    model = g.model(g("Gemm", pooled, np.outer([2, 0, 0], greys), -(greys**2)))
    result = accuracy_of(prepared(model, tmp_path, tmp_path / "images"))
    assert (result["top1"], result["reference_top1"], result["images"]) == (100, 100, len(classes))


def test_agreement_is_with_the_float_model(tmp_path):
    files = prepared(constant_classifier([7], 1000), tmp_path)
    write_result(files.reference, {}, {"top1_classes": [7, 7, 7, 3]})
    result = accuracy_of(files)
    assert (result["agreement"], result["top1"]) == (75, None)


def scaled_by(factor):
    g = Builder()
    return g.model(g("Mul", g.input([1, 2, 5, 5]), factor))


def test_a_model_without_classes_gets_a_signal_to_noise_ratio(tmp_path):
    files = prepared(scaled_by(2.02), tmp_path)
    onnx.save(scaled_by(2.0), files.float)
    predict_reference(files.float, files.inputs, 1, files.reference)
    result = accuracy_of(files)
    assert result["snr_db"] == pytest.approx(40, abs=0.01) and "agreement" not in result


@pytest.mark.parametrize(
    ("float_factor", "file_factor", "is_right"),
    [(2.0, None, True), (2.001, None, False), (2.1, 2.0, True), (2.1, 2.04, False)],
)
def test_a_wrong_artifact_is_refused(tmp_path, float_factor, file_factor, is_right):
    files = prepared(scaled_by(2.0), tmp_path)
    source = tmp_path / "quantized.onnx" if file_factor else files.float
    onnx.save(scaled_by(file_factor or 1.0), source)
    onnx.save(scaled_by(float_factor), files.float)
    arguments = (
        files.artifact,
        files.float,
        source,
        files.inputs,
        files.target,
        THREADS,
        files.result,
    )
    if is_right:
        verify(*arguments)
    else:
        with pytest.raises(BitsweepError, match="compiled model is wrong"):
            verify(*arguments)
    assert files.result.exists() == is_right


def test_nan_and_wrong_shapes_never_pass_for_close():
    good = np.array([1.0, np.nan])
    assert relative_error([good], [good]) == 0
    for wrong in (good[::-1], np.ones(2), good[None]):
        assert relative_error([wrong], [good]) == np.inf


def test_latency_keeps_its_samples(tmp_path):
    files = prepared(residual_network(), tmp_path, batch=2)
    least = Latency(rounds=3, seconds=0.03)
    measure_latency(files.artifact, files.float, files.inputs, files.target, least, files.result)
    result = read_result(files.result)
    samples = result["samples_ms"]
    assert len(result["samples_per_round"]) == len(result["yardstick_rounds_ms"]) == 3
    assert len(samples) == sum(result["samples_per_round"]) and result["warm_up_ms"]
    assert (result["median_ms"], result["max_ms"]) == (np.median(samples), max(samples))
    assert result["throughput"] == pytest.approx(2000 / result["median_ms"])
    assert result["size_mb"] == files.artifact.path.stat().st_size / 1e6
    assert result["settings"]["threads"] == THREADS


def test_speedup_pairs_the_rounds():
    ours, theirs = Timing([], [[1, 1, 9], [10], [2]]), Timing([], [[3], [30, 30], [100]])
    assert ours.speedup_over(theirs) == 3


def test_a_runtime_that_dies_fails_with_its_file(tmp_path):
    artifact = Artifact("onnxruntime", tmp_path / "absent.onnx", 1)
    with pytest.raises(BitsweepError, match=r"ended with status 1 while running .*absent\.onnx"):
        time_in_turns([artifact], [], 1, Latency(rounds=1, seconds=0))


def test_a_library_is_never_loaded_on_a_cpu_that_lacks_its_features(tmp_path):
    files = prepared(constant_classifier([7], 10), tmp_path)
    write_result(files.target, {}, {"threads": 1, "cpu_flags": ["avx4096"]})
    files.artifact.path.write_text("loading this would fail")
    verify(files.artifact, files.float, files.float, files.inputs, files.target, 1, files.result)
    assert read_result(files.result)["status"] == "compiled"
    least = Latency(rounds=1, seconds=0)
    measure_latency(files.artifact, files.float, files.inputs, files.target, least, files.result)
    assert "median_ms" not in read_result(files.result)
    assert accuracy_of(files)["reason"] == "this CPU lacks avx4096"


def test_host_leaves_out_features_that_a_virtual_machine_hides(monkeypatch):
    monkeypatch.setattr(probing.codegen, "llvm_get_system_cpu", lambda: "cascadelake")
    flags = frozenset(probing.required_flags(probing.resolve("haswell")))
    monkeypatch.setattr(probing, "cpu_flags", lambda: flags)
    assert set(probing.required_flags(probing.resolve("host"))) == flags


def test_an_unknown_cpu_gets_the_nearest():
    with pytest.raises(BitsweepError, match="nearest is 'haswell'"):
        probing.resolve("hasswell")
