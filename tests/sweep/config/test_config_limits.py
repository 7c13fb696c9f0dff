"""Configurations that are too large, and files that are named or broken in unusual ways."""

from pathlib import Path

import onnx
import pytest

from bitsweep.cli import main
from bitsweep.support.errors import ConfigError
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.endless_yaml import ENDLESS
from helpers.graphs import Builder


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path("config", name).parent.mkdir(parents=True, exist_ok=True)
    Path("config", name).write_text(text)


def refusal(capsys, *overrides):
    assert main(["run", *overrides, "--", "--dry-run"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("kind", ENDLESS)
def test_a_file_past_a_limit_is_refused_in_one_line(capsys, kind):
    text, message = ENDLESS[kind]
    write("target/mine.yaml", text)
    assert message in refusal(capsys, "targets=[mine]")


def test_a_file_that_hydra_includes_is_held_to_the_limits_too(capsys):
    write("experiment/mine.yaml", "defaults: [other]")
    write("experiment/other.yaml", ENDLESS["anchor"][0])
    assert "other.yaml, line 1: the anchor a holds" in refusal(capsys, "experiment=mine")


def test_an_override_may_not_nest_without_end(capsys):
    assert "nested too deeply" in refusal(capsys, "batches=" + "[" * 1000 + "]" * 1000)


def test_a_bad_file_that_is_not_chosen_is_named_and_left_out():
    write("experiment/other.yaml", ENDLESS["brackets"][0])
    errors = []
    assert resolve_sweep(["batches=3"], errors.append).axes.batches == (3,)
    assert ["config/experiment/other.yaml" in str(error) for error in errors] == [True]


@pytest.mark.parametrize("name", ["mine.YAML", "mine.Yml"])
def test_the_case_of_a_suffix_does_not_matter(capsys, name):
    write(f"target/{name}", "# Three threads\ncpu: host\nthreads: 3")
    assert resolve_sweep(["targets=[mine]"]).target("mine").threads == 3
    assert main(["list", "targets"]) == 0 and "Three threads" in capsys.readouterr().out
    write("target/mine.yaml", "cpu: host")
    assert "have the same name" in refusal(capsys, "targets=[mine]")


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        (["batches=[100000]"], "65,536"),
        (["threads=100000"], "1,024"),
        (["+shapes.resnet18.input=[1,3,100000,100000]"], "268,435,456"),
        (["models=[open.onnx]", "+shapes.open.x=[1,3,100000,100000]"], "268,435,456"),
        (["models=[fixed.onnx]", "batches=[1,60000]"], "268,435,456"),
        (["models=[sized]"], "268,435,456"),
    ],
)
def test_a_size_past_its_limit_is_refused_before_any_work(overrides, limit):
    for name, side in (("open", "side"), ("fixed", 224)):
        g = Builder()
        onnx.save(g.model(g("Relu", g.input(["N", 3, side, side], name="x"))), f"{name}.onnx")
    write("model/sized.yaml", "source: timm:resnet18\npreprocessing: {size: 100000}")
    with pytest.raises(ConfigError, match=f"limit (of|is) {limit}"):
        resolve_sweep(overrides)
