"""What format 1 stored must open, whole, in every later release. Never edit the files."""

import csv
import json
from pathlib import Path

import pytest

import bitsweep
from bitsweep.compiler.ir.kernel import Choice
from bitsweep.tuning.records import RecordStore
from helpers.stored import read_result

STORED = Path(__file__).parents[1] / "stored/format-1"


def test_the_summary_loads_with_every_cell_of_its_csv():
    frame = bitsweep.load_results(STORED)
    with (STORED / "results/summary.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(frame) == len(rows) > 0
    for (_, loaded), row in zip(frame.iterrows(), rows, strict=True):
        for column, text in filter(lambda cell: cell[1], row.items()):
            value = loaded[column]
            assert value == (text if isinstance(value, str) else pytest.approx(float(text), 1e-5))


def test_a_runs_results_open():
    results = [read_result(path) for path in STORED.glob("run/*.json")]
    assert len(results) == 4 and all(
        {"settings", "hardware", "versions"} <= r.keys() for r in results
    )


def test_every_tuning_record_is_read(tmp_path):
    (file,) = STORED.glob("tuning/*.jsonl")
    first, *records = map(json.loads, file.read_text().splitlines())
    store = RecordStore(tmp_path, first["conditions"])
    assert store.consult([file], ["cpu", "target", "threads"]) == []
    assert [(r.choice, r.seconds) for r in store.all] == [
        (Choice(**r["choice"]), r["seconds"]) for r in records
    ]
