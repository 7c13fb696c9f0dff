"""The commands that write where the user says never replace a file of the user's."""

import shutil
from pathlib import Path

import pytest

from bitsweep.cli import main
from bitsweep.results.library import append_info, read_info
from helpers.sweeps import SMALL, SMALL_RUN, small_project, sweep

pytestmark = pytest.mark.xdist_group("outputs")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    sweep(folder := small_project(tmp_path_factory.mktemp("outputs")), *SMALL, "threads=1")
    return folder


@pytest.fixture(autouse=True)
def project(swept, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(swept, tmp_path / "project"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def export(*more):
    return main(["export", SMALL_RUN, "-o", "shipped", *more])


def test_a_second_export_replaces_only_its_own_files(capsys):
    assert export() == 0
    Path("shipped/main.c").write_text("theirs")
    assert export() == 0 and Path("shipped/main.c").read_text() == "theirs"
    Path("shipped/example.c").write_text("edited")
    before = contents("shipped")
    assert export() == 2 and "example.c was changed" in capsys.readouterr().err
    assert export("--name", "other") == 2 and "holds other files" in capsys.readouterr().err
    assert contents("shipped") == before


def test_an_export_that_was_killed_is_carried_on(monkeypatch):
    replace, moved = Path.replace, []

    def die_after_three(source, target):
        if len(moved) == 3:
            raise KeyboardInterrupt
        moved.append(target)
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", die_after_three)
        # kill -9 cleans nothing up.
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        assert export() == 130
    assert any(path.name.startswith(".") for path in Path("shipped").iterdir())
    assert export() == 0 and Path("shipped/libmodel.so").exists()
    assert not any(path.name.startswith(".") for path in Path("shipped").iterdir())


def test_an_export_needs_the_check_of_this_very_library(capsys):
    info = read_info(library := Path(SMALL_RUN, "model.so"))
    append_info(library, info.model_copy(update={"batch": 2}))
    assert export() == 2 and "is not the check of this library" in capsys.readouterr().err


def test_an_export_needs_the_model_that_the_library_was_compiled_from(capsys):
    shutil.copy("results/models/net/model.onnx", "results/models/net/int8/model.onnx")
    assert export() == 2 and "The model has changed" in capsys.readouterr().err


def test_compile_refuses_to_replace_the_model_before_any_work(capsys):
    before = contents(".")
    assert main(["compile", "net.onnx", "-o", "net.onnx"]) == 2
    assert "net.onnx exists" in capsys.readouterr().err and contents(".") == before


def test_a_report_replaces_only_its_own_files(capsys):
    Path("report/figures").mkdir(parents=True)
    Path("report/figures/01-mine.svg").write_text("theirs")
    assert main(["report", "results"]) == main(["report", "results"]) == 0
    assert Path("report/figures/01-mine.svg").read_text() == "theirs"
    Path("report/summary.tex").write_text("edited")
    assert main(["report", "results"]) == 2 and "was changed" in capsys.readouterr().err
    assert Path("report/summary.tex").read_text() == "edited"
