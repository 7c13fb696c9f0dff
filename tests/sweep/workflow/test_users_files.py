from pathlib import Path

import pytest

from bitsweep.support.errors import ConfigError
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.workflow.users_files import keep_edited_files, note_report_files


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text="ours"):
    (path := Path("results", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def kept():
    files = filter(Path.is_file, Path("results/kept").rglob("*"))
    return {"/".join(file.parts[3:]): file.read_text() for file in files}


@pytest.mark.parametrize("name", ["summary.csv", "figures/loss.png", "models/a/model.onnx"])
def test_another_programs_results_folder_is_refused(name):
    write("notes.txt")
    resolve_sweep([])
    write(name)
    with pytest.raises(ConfigError, match="is not from a sweep"):
        resolve_sweep([])


def test_edited_and_added_files_are_moved_aside():
    for name in ("summary.csv", "summary.tex", "figures/01-a.svg", "figures/02-b.svg"):
        write(name)
    note_report_files()
    theirs = {"summary.tex": "edited", "figures/02-b.svg": "edited", "figures/03-c.svg": "added"}
    for name, text in theirs.items():
        write(name, text)
    keep_edited_files()
    assert kept() == theirs


def test_without_a_record_only_what_no_sweep_writes_is_moved():
    for name in ("summary.csv", "figures/01-a.svg", "figures/paper/plot.pdf"):
        write(name)
    keep_edited_files()
    assert list(kept()) == ["figures/paper/plot.pdf"]
