"""The functions of the package itself."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bitsweep
from bitsweep.api.sweeps import overrides_of
from bitsweep.results.library import append_info, read_info
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.data import export
from helpers.graphs import Builder, reference
from helpers.sweeps import small_project
from helpers.verifying import Row

pytestmark = pytest.mark.xdist_group("python")


def two_inputs():
    rng, g = np.random.default_rng(0), Builder()
    ids, x = g.input(["N", "T"], "int64", "ids"), g.input(["N", "T", 16], name="x")
    summed = g("Add", g("Gather", rng.normal(size=(30, 16)), ids), x)
    return g.model(g("MatMul", summed, rng.normal(size=(16, 2000))), g("Relu", summed))


def drawn(seed, length=20):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 30, (2, length)), rng.standard_normal((2, length, 16), np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, shapes = tmp_path_factory.mktemp("python"), {"ids": [1, "1..20"], "x": [1, "1..20", 16]}
    row = Row(export(two_inputs(), folder, shapes), folder, batch=2).compile()
    row.library.rename(folder / "model.so")
    return bitsweep.load_model(folder)


def test_each_thread_gets_its_own_answers_and_may_keep_them(model):
    cases = [drawn(seed, 20 - seed % 2 * seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(
            pool.map(lambda case: model(case[0], x=np.asfortranarray(case[1])), cases * 25)
        )
    for index, case in enumerate(cases):
        expected = reference(two_inputs(), *case)
        for got in answers[index :: len(cases)]:
            for ours, theirs in zip(got, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4)


IDS, X = drawn(0)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((IDS,), "one array for each of ids, x"),
        ((IDS, X.astype(float)), "of float32, not float64"),
        ((IDS.tolist(), X), "not list"),
        ((IDS[:1], X[:1]), r"shape \[2, .*not \[1, 20\]"),
        (drawn(0, 21), "from 1 to 20"),
        ((IDS, X[:, :5]), "of 5, and another input 20"),
        ((IDS + 30, X), "below 30"),
    ],
)
def test_other_arrays_are_refused(model, arrays, cause):
    with pytest.raises(bitsweep.InputError, match=cause):
        model(*arrays)


def test_pythons_values_become_settings_and_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(small_project(tmp_path))
    odd = Path("net.onnx").rename("it's, [a] ${b}.onnx")
    values = {"models": [odd], "batches": np.array([1, 2]), "label": "null", "dump_ir": True}
    values |= {"dataset": {"path": Path("images"), "limit": None}, "latency.seconds": 1e-7}
    sweep = resolve_sweep(list(overrides_of(values)))
    assert Path(sweep.model(*sweep.axes.models).source).name == odd.name
    assert (sweep.axes.batches, sweep.label, sweep.dump_ir) == ((1, 2), "null", True)
    assert sweep.latency.seconds == 1e-7 and sweep.splits["evaluation"].path.endswith("images")
    with pytest.raises(bitsweep.ConfigError, match="nearest is 'precisions'"):
        bitsweep.run(precision="int8")
    with pytest.raises(bitsweep.ConfigError, match="a object is no setting"):
        bitsweep.run(models=[object()])


def test_a_failed_row_raises_with_its_cause_even_outside_the_main_thread(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("damaged.onnx").write_text("no model")
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(bitsweep.BitsweepError, match="not a readable ONNX"),
    ):
        pool.submit(
            bitsweep.run, models="damaged.onnx", precisions="fp32", targets="aarch64", baselines=[]
        ).result()
    assert "models/damaged/export: bitsweep error" in capsys.readouterr().err


def test_ids_are_checked_for_a_library_that_does_not_check_them(model, tmp_path):
    info = read_info(library := Path(shutil.copy(model._path, tmp_path)))
    append_info(library, info.model_copy(update={"checks_indices": False}))
    ids, x = drawn(0)
    with pytest.raises(bitsweep.InputError, match="its values must be below 30"):
        bitsweep.load_model(library)(ids + 1_000_000, x)
