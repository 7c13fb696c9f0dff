"""The quantize step of a reconstructed precision, on a clock that ticks whenever it is read."""

import itertools
import time
from dataclasses import replace

import numpy as np
import onnx
import pytest

from bitsweep.quantize.driver import quantize_file
from bitsweep.quantize.methods.qronos import Drift
from bitsweep.quantize.methods.reconstruction import stages
from bitsweep.quantize.methods.reconstruction.checkpoints import Checkpoints
from bitsweep.quantize.mixed.search import quantize_mixed
from bitsweep.results.quantization import Reconstructed
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.targets.cpu_features import resolve
from bitsweep.tuning.layer_times import time_layers
from helpers.compiling import Compiled
from helpers.data import export, inputs_for, write_listed
from helpers.graphs import reference, residual_network, text_network
from helpers.precisions import bundled
from helpers.stored import read_result, write_result

SOURCE = residual_network(classes=40, size=(16, 16))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", itertools.count(0, 0.01).__next__)


@pytest.fixture
def folder(tmp_path):
    _, info = export(SOURCE, tmp_path)
    inputs_for(info, "calibration", write_listed(tmp_path / "images", range(48)), count=48)
    return tmp_path


def quantized(folder, name="w2a2-r", seconds=16, **changes):
    precision = bundled(name, reconstruction={"seconds": seconds}, **changes)
    files = folder / "model.onnx", folder / "calibration.json"
    quantize_file(*files, precision, 1, out := folder / "out/model.onnx", folder / "layers.csv")
    return onnx.load(out), Reconstructed.read(Reconstructed.beside(out))


def unseen(folder):
    inputs = inputs_for(folder / "model.json", path=write_listed(folder / "more", range(112)))
    others = [str(folder / f"more/image{seed}.JPEG") for seed in range(48, 112)]
    return inputs.batch_of(map(inputs.names.index, others))[0]


def test_it_beats_gptq_on_other_images_in_its_time_and_the_library_computes_the_file(folder):
    x = unseen(folder)
    gptq, unfitted = quantized(folder, seconds=0)
    model, record = quantized(folder)
    assert not unfitted.is_kept and "raise reconstruction.seconds" in unfitted.note
    assert (
        record.is_kept and 8 < record.seconds < 16.2 and (record.fitted, record.held_out) == (42, 6)
    )
    onnx.checker.check_model(model, full_check=True)
    before, after = (
        relative_error(reference(each, x), reference(SOURCE, x)) for each in (gptq, model)
    )
    assert after < before and record.snr_db > record.gptq_snr_db + 2
    library = Compiled(model, batch=len(x))
    assert library.is_all_integer and library.count("stored as 2-bit") == 4
    assert relative_error([library(x)], reference(model, x)) < after / 3
    assert [each.name for each in sorted((folder / "out").iterdir())] == [
        "model.onnx",
        "reconstruction.json",
    ]


def test_a_fit_that_goes_wrong_leaves_gptqs_file(folder, monkeypatch):
    gptq, _ = quantized(folder, seconds=0)

    def ruined(_stages, start):
        steps = {name: replace(how, scale=9 * how.scale) for name, how in start.activations.items()}
        return replace(start, activations=steps)

    monkeypatch.setattr(stages.Stages, "run", ruined)
    model, record = quantized(folder)
    assert model == gptq and record.snr_db < record.gptq_snr_db and "keeps GPTQ" in record.note


def test_a_stopped_run_refits_no_finished_block_unless_the_precision_changed(folder, monkeypatch):
    saved, save = [], Checkpoints.save

    def saving(self, stage, before, after, seconds):
        save(self, stage, before, after, seconds)
        saved.append((stage, before, after))
        if len(saved) in (2, 4):
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", saving)
    for name in ("w2a4-r", "w2a2-r"):
        with pytest.raises(KeyboardInterrupt):
            quantized(folder, name, 12)
    _, record = quantized(folder, seconds=12)
    assert [stage for stage, *_ in saved] == [0, 1, 0, 1, 2, 3] and record.seconds < 12.2
    left, resumed = saved[3][2], saved[4][1]
    assert left.activations == resumed.activations and left.layers != saved[2][1].layers
    for name, own in left.layers.items():
        np.testing.assert_array_equal(own.weights.real(), resumed.layers[name].weights.real())
        np.testing.assert_array_equal(own.bias, resumed.layers[name].bias)


def test_a_table_and_an_operator_without_a_gradient(tmp_path):
    _, info = export(text_network(), tmp_path)
    inputs_for(info, "calibration", count=32, pooled=True)
    _, record = quantized(tmp_path, "w3a3-r", 3, first_and_last_bits=None, embeddings=True)
    assert record.is_kept


def test_a_mixed_search_fits_on_none_of_the_inputs_that_judge_it(folder):
    target = {"llvm": resolve("host"), "threads": 1, "cpu_flags": []}
    write_result(folder / "t.json", {}, target)
    given = [folder / name for name in ("model.onnx", "calibration.json", "t.json")]
    drops = []
    for seconds in (0, 16):
        made = [folder / name for name in ("mixed.onnx", "layers.csv", "search.json")]
        mixed = {"aim": "size", "widths": [[2, 4], [2, 2]]}
        precision = bundled("mixed-r", mixed=mixed, reconstruction={"seconds": seconds})
        quantize_mixed(*given, precision, time_layers, *made)
        onnx.checker.check_model(made[0], full_check=True)
        drops.append(read_result(made[2])["expected_drop"])
    record = Reconstructed.read(Reconstructed.beside(made[0]))
    assert drops[1] <= drops[0] and record.snr_db != record.gptq_snr_db
    assert record.fitted + record.held_out == 32


def test_too_few_inputs_are_refused(folder):
    inputs_for(folder / "model.json", "calibration", folder / "images", count=7)
    with pytest.raises(BitsweepError, match=r"needs 8 inputs.*calibration\.count"):
        quantized(folder)


def test_the_closed_form_is_least_squares():
    rng = np.random.default_rng(0)
    rows, exact = (
        rng.normal(size=(2, 3, 5)).astype("f4"),
        rng.normal(3, 1, (2, 4000, 5)).astype("f4"),
    )
    patches = (0.7 * exact + rng.normal(1, 0.3, exact.shape)).astype("f4")
    drift = Drift(rows)
    for part in np.split(np.arange(4000), 4):
        drift.add(exact[:, part], patches[:, part])
    fitted = rows + drift.correction(centred=True)
    for group, got in enumerate(np.concatenate([fitted, drift.mean_error(fitted)], axis=2)):
        with_ones = np.pad(patches[group], ((0, 0), (0, 1)), constant_values=1)
        expected = np.linalg.lstsq(with_ones, exact[group] @ rows[group].T)[0].T
        np.testing.assert_allclose(got, expected, rtol=0.02, atol=0.02)


def test_a_precisions_own_budget_comes_before_the_sweeps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config/precision").mkdir(parents=True)
    (tmp_path / "config/precision/own.yaml").write_text(
        "weights: {bits: 3, rounding: reconstructed}\nreconstruction: {seconds: 1800}"
    )
    sweep, usual = resolve_sweep(["reconstruction.seconds=300"]), resolve_sweep([])
    assert [sweep.precision(x).reconstruction.seconds for x in ("w4a4-r", "own")] == [300, 1800]
    assert sweep.precision("w4a4") == usual.precision("w4a4")
