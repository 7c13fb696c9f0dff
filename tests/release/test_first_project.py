"""A project folder from the first release's `init` and manual, after the changelog's steps."""

import json
import shutil
from pathlib import Path

import pytest

from bitsweep.models.sources.create import create
from bitsweep.results.compilation import Compilation
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.targets.hardware import describe_hardware
from helpers.records import cpu_choice
from helpers.sweeps import QUICK, run, small_project, summary, sweep

STORED = Path(__file__).parents[1] / "stored/format-1"
CONFIG = STORED / "project/config"


def named(group):
    return sorted(path.stem for path in (CONFIG / group).iterdir())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(small_project(shutil.copytree(STORED / "project", tmp_path / "project")))
    for file in Path("config/precision").iterdir():
        file.write_text(file.read_text().replace("rounding: compensated", "rounding: gptq"))
    return Path.cwd()


@pytest.mark.parametrize("experiment", named("experiment"))
def test_each_experiment_resolves(experiment):
    assert resolve_sweep([f"experiment={experiment}"]).rows()


@pytest.mark.parametrize(
    ("axis", "group"),
    [
        ("models", "model"),
        ("targets", "target"),
        ("precisions", "precision"),
        ("passes", "pass_list"),
    ],
)
def test_each_file_resolves(axis, group):
    names = named(group)
    assert {*getattr(resolve_sweep([f"{axis}=[{','.join(names)}]"]).axes, axis)} >= {*names}


@pytest.mark.parametrize("name", ["arcface", "lstm", "super-resolution", "tiny-yolov2"])
def test_each_module_that_it_names_in_the_package_is_there(name):
    model = resolve_sweep([f"models=[{name}-random]"]).model(f"{name}-random")
    assert model.module["_target_"].startswith("bitsweep.models.sources.architectures.")
    assert list(create(model).module.parameters())


def test_a_sweep_runs_with_the_manuals_kernel_generator(folder):
    axes = "models=[net.onnx]", "precisions=[fp32]", "passes=[own]", "dataset.path=images"
    sweep(folder, *QUICK, *axes)
    assert [(row["passes"], row["status"], row["checked_by"]) for row in summary(folder)] == [
        ("O3", "ok", "kernels"),
        ("own", "ok", "kernels"),
    ]
    compiled = Compilation.read(folder / "results/runs/net/host/fp32/own/b1/compile.json")
    assert any("mine.matmul" in each.implementation for each in compiled.operators)


def test_a_model_of_the_packages_own_is_quantized_and_checked(folder):
    arguments = "--precision", "w4a8", "+shapes.super-resolution-random.input=[1,1,16,16]"
    result = run(folder, "bitsweep", "compile", "super-resolution-random", *arguments, *QUICK)
    assert result.returncode == 0 and "checked against ONNX Runtime" in result.stdout, result.stdout


def test_its_tuning_records_choose_the_kernel(folder):
    (file,) = shutil.copytree(STORED / "tuning", folder / "records").iterdir()
    head, *lines = file.read_text().splitlines()
    # Records count only on the CPU that measured them, so they are given this one's name.
    first, hardware = json.loads(head), describe_hardware()
    first["conditions"]["cpu"] = [hardware.cpu_id, *hardware.vector_features]
    file.write_text("\n".join([json.dumps(first), *lines, ""]))
    (folder / "config/target/zen5.yaml").write_text("cpu: znver5\nthreads: 2\n")
    arguments = "--target", "zen5", "--passes", "tuned", "tuning.seconds=0"
    arguments += ("tuning.records=[records]",)
    result = run(folder, "bitsweep", "compile", "conv-layer", *arguments)
    assert result.returncode == 0, result.stdout
    best = min(map(json.loads, lines), key=lambda each: each["seconds"] / each["rule_seconds"])
    compiled = Compilation.read(folder / "results/runs/conv-layer/zen5/fp32/tuned/b1/compile.json")
    (layer,) = (each for each in compiled.operators if each.multiply_adds)
    assert (
        best["choice"] != best["rule"] and str(cpu_choice(best["choice"])) in layer.implementation
    )
