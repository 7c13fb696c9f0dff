"""What each step has to say reaches the row and the page."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from markupsafe import Markup

from bitsweep.cli import main
from bitsweep.report.summary import collect, write_summary
from bitsweep.sweep.workflow import paths
from helpers.rows import MODEL, finished_row
from helpers.stored import read_result, write_result


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def page():
    assert main(["report", "results"]) == 0
    return Markup(Path("report/report.html").read_text()).striptags()


def reported(row):
    write_summary(collect([row]), {}, Path("results"))
    with open(paths.SUMMARY, newline="") as file:
        return next(csv.DictReader(file)), page()


def add(row, pattern, settings=None, **more):
    path = Path(row.path(pattern))
    known = read_result(path) if path.exists() and path.stat().st_size else {}
    write_result(path, settings or {}, known | more)


def test_every_steps_notes_and_the_revision_are_shown():
    row = finished_row(notes=["2 files are skipped"]).model_copy(update={"has_integers": True})
    model = MODEL | {"text": "causal", "revision": "12fd25f", "notes": ["its processor differs"]}
    add(row, paths.MODEL_INFO, model=model)
    add(row, paths.COMPILE_RESULT, why_no_generation="it is no GPT-2")
    inputs = {"model": model, "dataset": "d", "calibration_notes": ["1 is cut"]}
    add(row, paths.CALIBRATION.output, {"count": 4}, count=4, inputs=inputs)
    add(row, paths.PROFILE.output, notes=["a kernel passes the peak"])
    add(row, paths.LATENCY.output, {"threads": 1}, notes=["the reference ran another file"])
    counts = {"kernel_results": 12, "confirmed_results": 11, "error": 0.25, "float64_norms": True}
    add(
        row, paths.VERIFY.output, method="kernels", notes=["The inputs leave 'y' silent."], **counts
    )
    line, text = reported(row)
    notes = {
        *("2 files are skipped", "its processor differs", "1 is cut", "a kernel passes the peak"),
        *("has no prefill or decode, because it is no GPT-2", "the inputs leave 'y' silent"),
        "the reference ran another file",
    }
    assert set(line["notes"].split("; ")) == notes and all(note in text for note in notes)
    assert (line["revision"], line["checked_by"]) == ("12fd25f", "kernels")
    assert "m is at revision 12fd25f" in text and "11 of 12 results" in text and "float64" in text


@pytest.mark.parametrize(
    ("top1", "is_expected", "note", "is_warned"),
    [
        (69.5, True, "", False),
        (69.1, True, "", True),
        (67.0, True, "misses its limit of 1 points", True),
        (69.5, False, "keeps its limit of 1 points on the scored inputs", False),
        (None, True, "there is no top-1 to show", True),
    ],
)
def test_the_report_and_the_mixed_search_agree_on_its_limit(top1, is_expected, note, is_warned):
    change = dict.fromkeys(["top1_change", "top1_change_low", "top1_change_high"], (top1 or 0) - 70)
    scores = {"top1": top1, "reference_top1": 70, **change} if top1 else {}
    row = finished_row(precision="mixed", **scores).model_copy(update={"family": "mixed"})
    search = {"limit_met": is_expected, "expected_drop": 0.6 if is_expected else 1.4, "notes": []}
    add(row, paths.MIXED_SEARCH, {"mixed": {"limit": 1}}, **search)
    for pattern in (paths.QUANTIZE_MIXED.output, paths.MIXED_LAYER_TABLE):
        Path(row.path(pattern)).touch()
    line, text = reported(row)
    assert note in line["notes"] and bool(note) == bool(line["notes"])
    assert ("searched for a limit of its own" in text) == is_warned == ("No combination" in text)


def test_a_stored_top1_near_chance_decides_nothing():
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/results", "results")
    assert "near chance" not in page()
    document = read_result(Path(paths.SUMMARY_JSON))
    for line in document["rows"]:
        line.update(top1=0, top1_change=0, agreement=100 if line["precision"] == "fp32" else 60)
    Path(paths.SUMMARY_JSON).write_text(json.dumps(document))
    text = page()
    assert "top-1 of 0.0 is near chance" in text and "to judge by) is int8" not in text
    assert "to judge by) is fp32" in text
