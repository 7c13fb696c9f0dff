"""The answer, the findings, the history and comparisons, from a stored sweep."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import bitsweep
from bitsweep.cli import main
from bitsweep.cli.workflow import Outcome
from bitsweep.report.answer import answer
from bitsweep.report.cells import cell
from bitsweep.report.figures import pareto_front
from bitsweep.report.findings import findings
from bitsweep.report.groups import grouped, merged
from bitsweep.report.history import keep_in_history, read_summary
from bitsweep.report.summary import collect
from bitsweep.results.summary import Summary, SummaryRow
from bitsweep.support.files import write_text
from bitsweep.sweep.workflow import paths
from bitsweep.tasks.settings import Limits
from bitsweep.tasks.statistics import interval, paired_interval
from helpers.rows import finished_row
from helpers.stored import write_result

STORED = Path(__file__).parents[1] / "stored/format-1"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED / "results", tmp_path / "results")
    monkeypatch.chdir(tmp_path)


def edited(name, change):
    document = json.loads(Path("results/summary.json").read_text())
    for line in document["rows"]:
        change(line)
    Path(name).mkdir()
    Path(name, "summary.json").write_text(json.dumps(document))
    return name


def groups():
    return {group.target: group for group in grouped(merged([read_summary(Path("results"))]))}


def test_each_finding_appears_with_its_cause_and_only_then():
    found = {
        (line.target, line.precision, line.passes): findings(line, group)
        for group in groups().values()
        for line in group.timed
    }

    def rows_with(cause):
        return {row for row, causes in found.items() if cause in causes}

    assert {row[1:] for row in rows_with("simulated")} == {("int8", "simulated")}
    assert ("host", "int8", "round-trip") in rows_with("conversion")
    assert all(row[1] == "int8" and row[2] != "O3" for row in rows_with("conversion"))
    assert rows_with("narrow target") == {row for row in found if row[0] == "x86-64" and row[2]}
    assert {row[:2] for row in rows_with("no byte dot product")} == {("x86-64", "int8")}
    assert "does not use this CPU's VNNI" in found["x86-64", "int8", "O3"]["no byte dot product"]


def test_fewer_bits_that_gain_no_speed_are_explained():
    group = groups()["host"]
    wide = next(x for x in group.rows if (x.precision, x.passes) == ("int8", "O3"))

    def finding(size, gain):
        changes = {
            "precision": "w4a8",
            "size_mb": size * wide.size_mb,
            "speedup": gain * wide.speedup,
        }
        return findings(wide.model_copy(update=changes), group).get("no gain from fewer bits")

    assert "w4a8 is 0.98 times as fast as int8, as no instruction" in finding(0.5, 0.98)
    assert not finding(0.5, 1.3) and not finding(1, 0.98)


def row(precision, passes, speedup, top1, spread=0.01, **fields):
    return SummaryRow(
        model="m",
        target="t",
        batch=1,
        precision=precision,
        passes=passes,
        runtime="tvm",
        status="ok",
        speedup=speedup,
        speedup_low=speedup * (1 - spread),
        speedup_high=speedup * (1 + spread),
        top1=top1,
        top1_change=top1 - 80,
        top1_change_low=top1 - 81,
        top1_change_high=top1 - 79,
        metrics=["top1"],
        latency_median_ms=10 / speedup,
        images=100,
        size_mb=1.0,
        **fields,
    )


def test_the_answer_is_the_fastest_within_the_limit_and_names_ties():
    lines = [
        row("fp32", "O3", 2, 80),
        row("int8", "O3", 4, 79.3),
        row("int8", "tuned", 3.6, 79.3, 0.2),
    ]
    lines += [row("int8", "O2", 3.5, 79.3), row("w4a8", "O3", 6, 79.1)]
    lines.append(row("w1a1", "O3", 9, 1, collapsed="accuracy collapsed"))
    (group,) = grouped(lines)
    result = answer(group, Limits())
    text = " ".join(result.sentences)
    assert result.best is lines[1] and "2.00 times as fast as the best fp32" in text
    assert (
        "a tie with int8 with tuned:" in text
        and "-0.7 points" in text
        and "could be chance" in text
    )
    assert result.warnings == ["w1a1 with O3: accuracy collapsed."]
    assert answer(group, Limits(accuracy_limit=0.98)).best is lines[4]
    assert answer(group, Limits(accuracy_limit=0)).best is lines[4]


@pytest.mark.parametrize(
    ("speedup", "digest", "best"), [(2.06, "b", "O3"), (2.4, "a", "O3"), (2.4, "b", "mine")]
)
def test_a_changed_list_must_beat_its_base_with_other_code(speedup, digest, best):
    base = row("fp32", "O3", 2, 80, code_digest="a")
    mine = row("fp32", "mine", speedup, 80, code_digest=digest, base="O3")
    result = answer(*grouped([base, mine]), Limits())
    assert result.best.passes == best
    assert any("tie with fp32 with mine" in text for text in result.sentences) == (best == "O3")


@pytest.mark.parametrize(("again", "is_tie"), [(2.02, False), (1.6, True)])
def test_rows_with_the_same_code_show_how_large_noise_is(again, is_tie):
    lines = [
        row("fp32", name, speedup, 80, code_digest=digest)
        for name, speedup, digest in (("O3", 2, "a"), ("copy", again, "a"), ("mine", 2.4, "b"))
    ]
    assert grouped(lines)[0].is_tie(lines[0], lines[2]) == is_tie


def test_a_slow_spell_of_the_machine_is_told():
    lines = [row("int8", "O3", 4, 80), row("fp32", "O3", 2, 80), row("fp32", "O2", 1, 80)]
    lines[0].latency_median_ms *= 3
    (group,) = grouped(lines)
    assert "up to 3.0 times as fast" in answer(group, Limits()).warnings[0]


@pytest.mark.parametrize(("speedup", "warnings"), [(0.5, 1), (0.97, 0), (2, 0)])
def test_losing_to_onnx_runtime_is_said_plainly(speedup, warnings):
    result = answer(*grouped([row("int8", "O3", speedup, 80)]), Limits())
    assert ["2.00 times as fast, so" in text for text in result.warnings] == [True] * warnings


def test_the_pareto_front():
    assert pareto_front([(3, 9), (1, 5), (2, 5), (2, 7), (4, 9), (1, 4)]) == [1, 3, 0]


def test_intervals_match_published_values_and_cover_the_truth():
    assert interval(np.arange(263) < 81) == pytest.approx((25.53, 36.62), abs=0.01)
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        reference, flip = rng.random(300) < 0.7, rng.random(300) < 0.05
        low, high = paired_interval(reference ^ flip, reference)
        covered += low <= 100 * 0.05 * (0.3 - 0.7) <= high
    assert 370 <= covered < 400


def test_a_merged_report_keeps_machines_apart():
    def other_machine(line):
        line["hardware"]["cpu_id"] = "another"
        line["speedup"] *= 10

    other = edited("other", other_machine)
    both = grouped(merged([read_summary(Path(name)) for name in ("results", other)]))
    assert len(both) == 2 * len(groups()) and all(
        len({line.sweep for line in g.rows}) == 1 for g in both
    )
    assert main(["report", "results", other, "--model", "absent"]) == 2
    assert main(["report", "results", "--output", "results"]) == 2


def slower(factor):
    def change(line):
        for key in ("speedup", "speedup_low", "speedup_high"):
            line[key] /= (
                factor
                if (line["precision"], line["passes"], line["target"]) == ("int8", "O3", "host")
                else 1
            )

    return change


def less_accurate(count):
    def change(line):
        hits = np.unpackbits(np.frombuffer(bytes.fromhex(line["hits"]), np.uint8))
        hits[np.flatnonzero(hits)[:count]] = 0
        line["hits"] = np.packbits(hits).tobytes().hex()

    return change


def on_other_hardware(line):
    slower(3)(line)
    line["hardware"]["cpu_id"] = "another"


@pytest.mark.parametrize(
    ("change", "status", "text"),
    [
        (copy.copy, 0, "regressions: 0"),
        (slower(1.04), 0, "regressions: 0"),
        (slower(3), 1, "int8/O3/b1: 0.33 of its speed"),
        (less_accurate(1), 0, "regressions: 0"),
        (less_accurate(12), 1, "top1 fell"),
        (lambda line: line.update(disturbed="noise"), 0, "a loss of speed could be hidden"),
        (on_other_hardware, 0, "the hardware differs"),
        (lambda line: line.update(status="failed"), 1, "was ok, and is failed"),
    ],
)
def test_compare_reports_only_real_regressions(capsys, change, status, text):
    assert main(["compare", "results", edited("new", change)]) == status
    assert text in capsys.readouterr().out


def test_a_faster_reference_is_no_regression(capsys):
    path = Path(edited("new", slower(3)), "summary.json")
    document = json.loads(path.read_text())
    document["versions"]["onnxruntime"] = "99"
    path.write_text(json.dumps(document))
    assert main(["compare", "results", "new"]) == 0
    assert "times are compared" in capsys.readouterr().out


@pytest.mark.parametrize("status", ["failed", "unsupported", "compiled"])
@pytest.mark.parametrize("precisions", [["int8"], ["fp32"], ["fp32", "int8"]])
def test_rows_without_figures_still_get_a_page(status, precisions):
    def unmeasured(line):
        if line["precision"] in precisions:
            names = ("model", "target", "precision", "passes", "batch", "runtime")
            kept = {name: line[name] for name in names}
            line.clear()
            line.update(kept, status=status, reason="its own cause")

    assert main(["report", edited("some", unmeasured)]) == 0
    assert "its own cause" in Path("report/report.html").read_text()


def test_a_row_that_was_timed_on_a_slow_machine_shows_no_time_and_is_not_ranked():
    def lines(*timings, rounds=10):
        rows = [finished_row(precision=f"p{index}", agreement=100) for index in range(len(timings))]
        for each, (ms, speedup) in zip(rows, timings, strict=True):
            times = {"median_ms": ms, "speedup": speedup, "samples_per_round": [1] * rounds}
            write_result(Path(each.path(paths.LATENCY.output)), {"threads": 2}, times)
        return collect(rows)

    slowed, steady = both = lines((32.5, 3.72), (24.5, 1.55))
    assert [cell(each, "latency_median_ms") for each in both] == ["disturbed", "24.50"]
    assert "3.2 times as slow" in slowed.notes and not steady.disturbed
    given = answer(*grouped(both), Limits())
    assert given.best is steady and "leaves out p0 with O3" in given.advice[0]
    # A drift that is small counts only if it turns the order around.
    assert [each.is_slowed for each in lines((11, 2.4), (10, 2.2))] == [True, False]
    assert not any(each.is_slowed for each in lines((11, 2.4), (12, 1.8)))
    assert not any(each.is_slowed for each in lines((32.5, 3.72), (24.5, 1.55), rounds=2))


def test_a_sweep_times_such_a_row_again_once(monkeypatch, capsys):
    calls = []

    def run_workflow(sweep, for_snakemake, _is_verbose):
        calls.append(list(for_snakemake))
        for each in sweep.rows():
            write_text(Path(each.path(paths.LATENCY.output)), "x" * len(calls))
        lines = [
            SummaryRow(**dict(x), status="ok", is_slowed=x.precision == "int8")
            for x in sweep.rows()
        ]
        Summary(settings={}, rows=lines).write(Path(paths.SUMMARY_JSON))
        write_text(Path(paths.REPORT), "")
        return Outcome(0, f"table {len(calls)}")

    monkeypatch.setattr("bitsweep.cli.run.run_workflow", run_workflow)
    assert main(["run", "baselines=[]"]) == 0 and capsys.readouterr().out == "table 2"
    assert calls == [[], ["--forcerun", "results/runs/resnet18/host/int8/O3/b1/latency.json"]]


def test_the_history_keeps_each_different_summary_once():
    def labelled(label):
        document = json.loads(Path("results/summary.json").read_text())
        document["settings"]["label"] = label
        Path("results/summary.json").write_text(json.dumps(document))
        keep_in_history("{}")

    for label in ("first", "first", "../a b"):
        labelled(label)
    entries = sorted(Path("results/history").iterdir())
    assert [entry.name.partition("Z-")[2] for entry in entries] == ["first", ".._a_b"]
    assert bitsweep.load_results(entries[0]).equals(bitsweep.load_results("."))
    assert [read_summary(Path(label)).path.parent for label in ("first", "../a b")] == entries


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format": 1}', '{"format": 1, "settings": {}, "rows": [3]}']
)
def test_a_damaged_summary_is_named(capsys, content):
    Path("results/summary.json").write_text(content)
    assert main(["report", "results"]) == 2 and "summary.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["speedup", "top1", "size_mb", "model"])
def test_a_cell_of_the_wrong_type_is_damage(capsys, column):
    odd = edited("odd", lambda line: line.update({column: ["1,5"]}))
    for command in (["report", odd], ["compare", "results", odd]):
        assert main(command) == 2 and "summary.json is damaged" in capsys.readouterr().err


def test_the_page_sorts_and_filters_in_a_browser_without_a_network(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    assert (
        main(["report", edited("odd", lambda line: line.update(model="<script>alert(1)</script>"))])
        == 0
    )
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser, args=quiet).new_page(offline=True)
        problems, asked = [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: asked.append(request.url))
        page.goto((tmp_path / "report/report.html").as_uri())
        assert (
            page.locator(".answer h3")
            .first.inner_text()
            .startswith("<script>alert(1)</script> on host")
        )
        assert page.evaluate(
            "document.images.length > 3 && [...document.images].every(i => i.naturalWidth)"
        )
        column = page.locator("#rows th").all_inner_texts().index("median ms")
        page.fill("#filter", "HOST int8")
        for sign in (1, -1):
            page.click("text=median ms")
            times = list(
                map(
                    float,
                    page.locator(f"#rows tr:visible td:nth-child({column + 1})").all_inner_texts(),
                )
            )
            assert times == sorted(times)[::sign] and len(times) == 3
        page.set_viewport_size({"width": 360, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert not problems and all(url.startswith(("file:", "data:")) for url in asked)
    assert len(os.listdir("report/figures")) > 3
