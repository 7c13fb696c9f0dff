import base64
import csv
import re
from pathlib import Path

import pytest

from bitsweep.report.history import read_summary
from bitsweep.report.page import write_report
from bitsweep.report.summary import collect, write_summary
from bitsweep.report.terminal import print_table
from bitsweep.sweep.workflow import paths
from helpers.rows import MODEL, finished_row
from helpers.stored import write_result


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def page_of(rows):
    write_summary(collect(rows), {}, Path())
    write_report([read_summary(Path())], Path())
    return Path("report.html").read_text()


def summary_of(rows):
    write_summary(collect(rows), {}, Path())
    with open("summary.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_cells_that_were_not_measured_are_empty():
    (line,) = summary_of([finished_row(integer_share=60.0)])
    assert (line["status"], line["top1"], line["latency_median_ms"]) == ("ok", "", "0.0123457")
    assert line["notes"] == "40% of its multiply-adds run in float"


@pytest.mark.parametrize(
    ("share", "text"),
    [(100, "100% int8"), (60, "60% int8 + 40% fp32"), (99.99, "99.9% int8 + 0.01% fp32")],
)
def test_a_row_says_which_arithmetic_ran(share, text):
    assert summary_of([finished_row(integer_share=share)])[0]["arithmetic"] == text


@pytest.mark.parametrize(
    ("scores", "note"),
    [
        ({"top1": 4.0, "reference_top1": 80.0}, "accuracy collapsed: top-1 4.0, against 80.0"),
        ({"agreement": 12.0}, "accuracy collapsed: only 12.0%"),
        ({"top1": 78.0, "reference_top1": 80.0}, ""),
    ],
)
def test_a_collapse_is_flagged_beside_the_float_figure(scores, note):
    notes = summary_of([finished_row(**scores)])[0]["notes"]
    assert notes.startswith(note) and bool(notes) == bool(note)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("noise\nbitsweep error: It broke.\n", "It broke"),
        ("Fatal Python error: Segmentation fault\n", "the process crashed (Segmentation fault)"),
        ("", "the process was stopped before it finished"),
        (
            "a\nLLVM gave up\n",
            "the process was stopped before it finished, after it wrote 'LLVM gave up'",
        ),
    ],
)
def test_old_figures_are_not_shown_after_an_earlier_step_fails(log, cause):
    row = finished_row()
    Path(row.path(paths.COMPILE.output)).unlink()
    Path(row.path(paths.COMPILE.log)).write_text(log)
    (line,) = collect([row], set(row.results()))
    assert line.reason == f"compile failed: {cause}. Log: {row.path(paths.COMPILE.log)}"
    assert line.status == "failed" and line.latency_median_ms is None


@pytest.mark.parametrize(
    ("asked", "used", "is_told"), [(128, 4, True), (4, 4, False), (128, 90, False)]
)
def test_too_few_calibration_inputs_are_told(asked, used, is_told):
    row = finished_row().model_copy(update={"has_integers": True})
    drawn = {"count": used, "inputs": {"model": MODEL, "dataset": "d"}}
    write_result(Path(row.path(paths.CALIBRATION.output)), {"count": asked}, drawn)
    assert summary_of([row])[0]["notes"].startswith(f"calibrated on only {used} ") == is_told


def test_a_doubt_about_the_roofline_reaches_the_row():
    row = finished_row()
    write_result(Path(row.path(paths.PROFILE.output)), {}, {"notes": ["conv passed the peak"]})
    assert summary_of([row])[0]["notes"] == "conv passed the peak"


def test_a_damaged_result_fails_only_its_row():
    rows = [finished_row("a"), finished_row("b")]
    Path(rows[0].path(paths.LATENCY.output)).write_text('{"format": 1, "sam')
    lines = collect(rows)
    assert [line.status for line in lines] == ["failed", "ok"]
    assert "latency.json is damaged" in lines[0].reason


def test_names_stay_text(capsys):
    name = '=cmd("x"), <script>[red]:smile:'
    rows = [finished_row(name, precision="$\\frac<script>$")]
    assert summary_of(rows)[0]["model"] == f"'{name}"
    page = page_of(rows)
    assert page.count("<script") == 1 and "&lt;script&gt;[red]" in page
    assert r"\<script\>\[red\]" in Path("summary.md").read_text()
    assert r"\$\textbackslash{}frac" in Path("summary.tex").read_text()
    print_table(collect(rows))
    assert re.search(rf"{re.escape(name)} .* 0\.012 +2\.50x +97\.5", capsys.readouterr().out)


def test_the_page_holds_a_plot_for_each_model_and_needs_no_network():
    page = page_of([finished_row("a"), finished_row("b")])
    plots = [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)"', page)]
    assert len(plots) == 2 and all("agreement with the float model" in plot for plot in plots)
    assert "http" not in re.sub(r'base64,[^"]+', "", page)
