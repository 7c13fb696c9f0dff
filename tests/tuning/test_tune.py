"""The tune step on real kernels, and what is compiled from it."""

import csv
import pickle
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from bitsweep.compiler.emit.build import compile_model
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.pipeline import plan_kernels
from bitsweep.measure.artifact import Artifact
from bitsweep.results.tuning import WholeModel
from bitsweep.support.numerics import relative_error
from bitsweep.targets.cpu_features import required_flags, resolve
from bitsweep.targets.hardware import why_not_runnable
from bitsweep.tuning.bench import Bench
from bitsweep.tuning.generator_task import GeneratorTask, generator_tasks
from bitsweep.tuning.model import TunedModel
from bitsweep.tuning.settings import Tuning
from bitsweep.tuning.tune import tune_model
from helpers.amx import AMX, tiles  # noqa: F401
from helpers.compiling import THREADS, context_of, imported, pass_list
from helpers.data import export, inputs_for
from helpers.graphs import Builder, reference, residual_network
from helpers.precisions import bundled, quantize
from helpers.stored import read_result, write_result


class Run:
    """One combination's files, in a results folder of its own."""

    def __init__(self, folder, model, cpu="host"):
        self.folder, (self.onnx, self.info) = folder, export(model, folder)
        self.inputs = inputs_for(self.info, "check", count=1)
        self.choices, self.passes = folder / "choices.json", pass_list("tuned")
        self.aim_at(cpu)

    def aim_at(self, cpu):
        llvm, self.target = resolve(cpu), self.folder / "target.json"
        probed = {"llvm": llvm, "threads": THREADS, "cpu_flags": required_flags(llvm)}
        write_result(self.target, {}, probed)

    def arguments(self, trials, seconds=1000, **settings):
        folder, budget = self.folder, Tuning(seconds=seconds, trials=trials, **settings)
        files = self.onnx, self.info, self.target
        return (
            *files,
            self.passes,
            1,
            budget,
            folder / "tuning",
            "",
            self.choices,
            folder / "search",
        )

    def tune(self, trials, **settings):
        tune_model(*self.arguments(trials, **settings))
        return read_result(self.choices)

    def compile(self):
        # A library that is loaded stays loaded under its name.
        self.library, result = self.folder / f"{time.time_ns()}.so", self.folder / "compile.json"
        files = self.onnx, self.info, self.target, self.choices
        compile_model(*files, self.passes, 1, self.library, result)
        return read_result(result)

    def error(self):
        inputs, _ = next(self.inputs.batches())
        got = Artifact("tvm", self.library, 1).open(THREADS).run(inputs)
        return relative_error(got, reference(onnx.load(self.onnx), *inputs))


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("bitsweep.tuning.model._PROFILE_SECONDS", 0)
    monkeypatch.setattr("bitsweep.tuning.model._COMPARISON_SECONDS", 0)


@pytest.fixture
def every_candidate_wins(monkeypatch):
    monkeypatch.setattr(GeneratorTask, "measure", lambda _, others: [2.0] + [1.0] * len(others))


def whole_model_takes(monkeypatch, ratio):
    timed = TunedModel.time_against_untuned
    monkeypatch.setattr(
        TunedModel,
        "time_against_untuned",
        lambda *a: timed(*a).model_copy(
            update={"ratio": ratio, "kept": "tuned" if ratio < 1 else "untuned"}
        ),
    )


def one_convolution():
    rng, g = np.random.default_rng(0), Builder()
    x = g.round_trip(g.input([1, 32, 9, 9]), 0.03, 128)
    weights = g.dequantize(rng.integers(-60, 60, (32, 32, 1, 1)), 0.01, dtype="int8")
    return g.model(g("Conv", x, weights))


@pytest.mark.parametrize("trials", [0, 1, 9])
def test_any_budget_gives_a_right_model_and_says_what_was_tuned(tmp_path, trials):
    run = Run(tmp_path, residual_network(classes=64))
    result = run.tune(trials)
    assert len(result["records"]) == trials and result["settings"]["threads"] == THREADS
    assert result["tuned_kernels"] == len({record["kernel"] for record in result["records"]})
    reasons = [entry["reason"] for entry in run.compile()["operators"]]
    assert sum("by measurement" in reason for reason in reasons) >= result["tuned_kernels"]
    assert run.error() < 1e-5
    with (tmp_path / "search/progress.csv").open() as file:
        assert len(list(csv.DictReader(file))) == trials


@pytest.mark.parametrize(("ratio", "kept"), [(0.9, "tuned"), (1.1, "untuned")])
def test_the_faster_whole_model_is_kept(tmp_path, monkeypatch, every_candidate_wins, ratio, kept):
    whole_model_takes(monkeypatch, ratio)
    result = Run(tmp_path, one_convolution()).tune(1)
    (record,), (choice,) = result["records"], result["choices"].values()
    assert result["whole_model"]["kept"] == kept and len(result["whole_model"]["tuned_ms"]) >= 5
    assert choice == record["choice" if kept == "tuned" else "rule"]


@pytest.mark.parametrize("is_named", [False, True])
def test_choices_that_slowed_the_whole_model_stay_rejected_without_a_budget(
    tmp_path, monkeypatch, every_candidate_wins, is_named
):
    whole_model_takes(monkeypatch, 1.1)
    (record,) = Run(tmp_path, one_convolution()).tune(1)["records"]
    run = Run(tmp_path / "other" if is_named else tmp_path, one_convolution())
    result = run.tune(1, seconds=0, records=[str(tmp_path)] * is_named)
    assert list(result["choices"].values()) == [record["rule"]] != [record["choice"]]
    assert (result["whole_model"]["ratio"], result["whole_model"]["kept"]) == (1.1, "untuned")


def test_a_candidate_that_computes_something_else_does_not_count(tmp_path, monkeypatch):
    generate, calls = GeneratorTask._generated, iter(range(99))

    def miscompile(*arguments):
        function, (parameters, *rest) = generate(*arguments)
        return function, [parameters * (2 if next(calls) == 1 else 1), *rest]

    monkeypatch.setattr(GeneratorTask, "_generated", miscompile)
    result = Run(tmp_path, one_convolution()).tune(2)
    wrong, right = result["records"]
    assert wrong["seconds"] is None and right["seconds"] > 0
    assert wrong["choice"] not in result["choices"].values()


def test_candidates_run_on_the_pool_that_ships_and_leave_no_threads(tmp_path, monkeypatch):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def count_while_timing(timers):
        seconds = [run() for run in timers]
        during.append(threads())
        return seconds

    monkeypatch.setattr("bitsweep.tuning.bench.time_in_rounds", count_while_timing)
    context, during = context_of(), []
    context.backend = replace(context.backend, threads=5)
    planned = Graph(plan_kernels(imported(one_convolution()), context))
    (task,) = generator_tasks(planned, Bench(context)).values()
    for choice in task.choices[1:3]:
        assert all(task.measure([choice]))
    assert [len(found - threads()) for found in during] == [4, 4]


def test_a_killed_run_loses_no_finished_measurement(tmp_path):
    run = Run(tmp_path, residual_network(classes=64))
    (tmp_path / "arguments").write_bytes(pickle.dumps(run.arguments(32)))
    script = "import pickle, bitsweep.tuning.tune as tune\n"
    script += "tune.tune_model(*pickle.load(open('arguments', 'rb')))"

    def stored():
        return "".join(path.read_text() for path in tmp_path.glob("tuning/*.jsonl")).split("\n")[
            :-1
        ]

    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as process:
        while len(stored()) <= 16 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    before = stored()
    assert 16 < len(before) <= 32 and not run.choices.exists()
    assert len(run.tune(32)["records"]) == 32
    assert stored()[: len(before)] == before and len(stored()) == 33
    run.compile()
    assert run.error() < 1e-5


def test_named_records_compile_without_tuning(tmp_path, monkeypatch, every_candidate_wins):
    whole_model_takes(monkeypatch, 0.5)
    theirs = Run(tmp_path / "theirs", one_convolution()).tune(3)
    monkeypatch.delattr(TunedModel, "profile")
    run = Run(tmp_path / "ours", one_convolution())
    ours = run.tune(3, seconds=0, records=[str(tmp_path / "theirs")])
    assert ours["choices"] == theirs["choices"] != {} and not ours["notes"]
    run.compile()
    assert run.error() < 1e-5


def test_records_of_one_target_never_reach_another(tmp_path, monkeypatch, every_candidate_wins):
    run = Run(tmp_path, one_convolution(), "cascadelake")
    with monkeypatch.context() as patch:
        # As if this CPU had VNNI; nothing of that target is run.
        patch.setattr("bitsweep.results.target.why_not_runnable", lambda _: None)
        patch.setattr(TunedModel, "profile", lambda _: 1.0)
        patch.setattr(
            TunedModel, "time_against_untuned", lambda *_: WholeModel(ratio=0.5, kept="tuned")
        )
        assert run.tune(4)["choices"]

    def has_vnni():
        run.compile()
        return b"vpdpbusd" in subprocess.check_output(["objdump", "-d", run.library])

    assert has_vnni()
    run.aim_at("haswell")
    result = run.tune(0, records=[str(tmp_path)])
    assert not result["records"] and "target differ" in result["notes"][0] and not has_vnni()
    assert why_not_runnable(required_flags(resolve("haswell"))) or run.error() < 1e-5


def test_metaschedule_searches_what_has_no_generator_and_resumes(tmp_path, monkeypatch):
    rng, g = np.random.default_rng(0), Builder()
    cube = g(
        "ConvTranspose", g.input([1, 4, 6, 8, 8]), rng.normal(size=(4, 8, 3, 3, 3)), pads=[1] * 6
    )
    run = Run(tmp_path, g.model(g("Relu", cube)))
    assert run.tune(4)["kernels"] == 0
    # Any schedule that passed its check then counts as better than the generic one.
    monkeypatch.setattr("bitsweep.tuning.task._WORTHWHILE_RATIO", 1e9)
    whole_model_takes(monkeypatch, 0.5)
    first = run.tune(4, searches=["metaschedule"])
    second = run.tune(8, searches=["metaschedule"])
    assert len(first["records"]) == 4 and second["records"][:4] == first["records"]
    assert len({record["choice"] for record in second["records"]}) >= 7
    assert second["settings"]["threads"] == THREADS and len(second["schedules"]) == 1
    assert any(
        "MetaSchedule" in work["implementation"] for work in run.compile()["functions"].values()
    )
    assert run.error() < 1e-5
    assert "sch.split" in (tmp_path / "search/schedules.txt").read_text()


@pytest.mark.usefixtures("tiles")
def test_tiles_and_vectors_both_pass_their_check_on_a_padded_layer(tmp_path):
    g, weights = Builder(), np.random.default_rng(0).normal(size=(32, 64, 3, 3))
    run = Run(tmp_path, g.model(g("Conv", g.input([1, 64, 9, 9]), weights, pads=[1] * 4)))
    onnx.save(quantize(run.onnx, run.inputs), run.onnx)
    # Without flags to ask for, modelled tiles are timed as if they were real.
    llvm = resolve(AMX.cpu, AMX.triple, AMX.attributes)
    write_result(run.target, {}, {"llvm": llvm, "threads": THREADS, "cpu_flags": []})
    records = run.tune(trials=2)["records"]
    on_tiles = [record["choice"]["algorithm"] == "packed GEMM" for record in records]
    assert sorted(on_tiles) == [False, True] and all(record["seconds"] for record in records)


@pytest.mark.parametrize("name", ["bf16", "int16", "w4g32", "w4a4", "w2a2"])
def test_candidates_of_other_widths_pass_their_check(tmp_path, name):
    g, weights = Builder(), np.random.default_rng(0).normal(size=(32, 48, 3, 3))
    source = g.model(g("Conv", g.input([1, 48, 9, 9]), weights, pads=[1] * 4))
    run = Run(tmp_path, source)
    onnx.save(quantize(run.onnx, run.inputs, bundled(name, first_and_last_bits=None)), run.onnx)
    records = run.tune(trials=3)["records"]
    assert len(records) == 3 and all(record["seconds"] for record in records)
    run.compile()
    assert run.error() < 1e-4
