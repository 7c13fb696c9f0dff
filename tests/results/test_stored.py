"""What each format stored must open, whole, in every later release. Never edit the files."""

import csv
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

import bitsweep
from bitsweep.cli import main
from bitsweep.results.accuracy import Accuracy
from bitsweep.results.compilation import Compilation
from bitsweep.results.measurements import Profile, Times
from bitsweep.results.summary import Summary
from bitsweep.results.tuning import Choices, StoredTrial
from helpers.compiling import Machine, context_of
from helpers.records import cpu_choice, cpu_store
from helpers.stored import read_result, write_result

STORED = Path(__file__).parents[1] / "stored/format-1"
FORMATS = pytest.mark.parametrize("stored", sorted(STORED.parent.iterdir()), ids=lambda p: p.name)
KINDS = {"accuracy": Accuracy, "compile": Compilation, "latency": Times, "profile": Profile}


@FORMATS
def test_the_summary_loads_with_every_cell_of_its_csv(stored):
    frame = bitsweep.load_results(stored)
    with (stored / "results/summary.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(frame) == len(rows) > 0
    for (_, loaded), row in zip(frame.iterrows(), rows, strict=True):
        for column, text in filter(lambda cell: cell[1], row.items()):
            value = loaded[column]
            assert value == (text if isinstance(value, str) else pytest.approx(float(text), 1e-5))


def missing(stored, opened, where=""):
    """The values of a stored file that its record lacks, or holds differently."""
    if isinstance(stored, dict) and isinstance(opened, dict):
        keys = stored.keys() - {"format"}
        return [each for k in keys for each in missing(stored[k], opened.get(k), f"{where}.{k}")]
    if isinstance(stored, list) and len(stored) == len(opened or ()):
        return [
            each for a, b in zip(stored, opened or (), strict=True) for each in missing(a, b, where)
        ]
    return [] if stored == opened else [where]


@pytest.mark.parametrize(
    "path", sorted(STORED.parent.glob("*/run/*.json")), ids=lambda p: f"{p.parts[-3]}-{p.stem}"
)
def test_a_runs_results_open_whole(path):
    assert missing(read_result(path), json.loads(KINDS[path.stem].read(path).as_json())) == []


@FORMATS
def test_the_summary_opens_whole(stored):
    path = stored / "results/summary.json"
    assert set(missing(read_result(path), json.loads(Summary.read(path).as_json()))) == set()


def test_format_1s_prose_becomes_facts():
    functions = Compilation.read(STORED / "run/compile.json").functions
    kinds = {name.partition("_")[0]: work.kind for name, work in functions.items()}
    assert kinds["pack"] == "layout" and "kernel" in kinds.values()
    assert all(work.operators for work in functions.values() if work.kind == "kernel")
    assert {line.judged_by for line in Summary.read(STORED / "results/summary.json").rows} == {
        "top1"
    }


@pytest.mark.parametrize(
    "command", [["report", "results"], ["compare", "results", "results"], ["run"]]
)
def test_a_later_releases_folder_is_told_and_left_alone(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    path = shutil.copytree(STORED / "results", tmp_path / "results") / "summary.json"
    path.write_text(text := json.dumps(read_result(path) | {"format": Summary.format() + 1}))
    assert main(command) == 2 and "needs a newer bitsweep" in capsys.readouterr().err
    assert path.read_text() == text


def test_a_figure_that_was_not_measured_is_left_out():
    document = json.loads(Accuracy(settings={}, snr_db=None, top1=70).as_json())
    assert (document["top1"], document["snr_db"], "perplexity" in document) == (70, None, False)


def test_every_tuning_record_is_read(tmp_path):
    (file,) = STORED.glob("tuning/*.jsonl")
    first, *records = map(json.loads, file.read_text().splitlines())
    store = cpu_store(tmp_path, first["conditions"])
    assert store.consult([file], ["cpu", "target", "threads"]) == []
    assert [(r.choice, r.seconds) for r in store.all] == [
        (cpu_choice(r["choice"]), r["seconds"]) for r in records
    ]
    for opened, record in zip(store.all, records, strict=True):
        kept, stored = asdict(opened.choice), record["choice"]
        assert all(kept[name] == value for name, value in stored.items() if value not in (0, 1))
        assert all(value == stored[name] for name, value in kept.items())


@pytest.mark.parametrize(
    ("cuda", "fields", "spelled"),
    [
        (
            "sm_80",
            {"algorithm": "mma", "pixels": 2, "blocks": 4, "chunks": 4, "parts": 1, "stages": 3},
            "mma, tile 128x64, 4x1 warps, 3 stages",
        ),
        ("sm_80", {"algorithm": "one-row", "chunks": 8}, "GEMV, 8 warps"),
        (None, {"algorithm": "one-row", "blocks": 2}, "GEMV, tile 1x2, 1 chunks"),
        (None, {"algorithm": "window", "chunks": 4}, "pooling, 4 chunks"),
        (None, {"algorithm": "product", "pixels": 6}, "batched matmul, tile 6x1, 1 chunks"),
        ("sm_80", {"algorithm": "normalize", "chunks": 8}, "normalize, 8 warps"),
        (None, {"algorithm": "normalize", "chunks": 8}, "normalize, 8 chunks"),
    ],
)
def test_a_choice_of_format_1_means_what_it_did_on_its_backend(tmp_path, cuda, fields, spelled):
    choice = {"pixels": 1, "blocks": 1, "wraps": False, "patch": 0, "parts": 1} | fields
    trial = {"kernel": "key", "choice": choice, "seconds": 1, "rule": choice, "rule_seconds": 2}
    contents = {"kernels": 1, "tuned_kernels": 1, "choices": {"key": choice}, "schedules": {}}
    contents |= {"format": 1, "whole_model": None, "notes": [], "records": [trial]}
    write_result(path := tmp_path / "choices.json", {}, contents)
    line = StoredTrial.parse(json.dumps({"format": 1} | trial), path)
    document, backend = Choices.read(path), context_of(Machine(cuda=cuda)).backend
    for stored in (document.choices["key"], document.records[0].rule, line.choice, line.rule):
        assert str(backend.stored_choice(stored)) == spelled
