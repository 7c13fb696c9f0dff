"""Latency against throughput, from a stored sweep of which one target is given streams."""

import json
import shutil
from pathlib import Path

from bitsweep.report.answer import answer
from bitsweep.report.groups import grouped, merged
from bitsweep.report.history import read_summary
from bitsweep.report.page import write_report
from bitsweep.report.serving import servings
from bitsweep.report.terminal import print_answers

STORED = Path(__file__).parents[1] / "stored/format-1/results"


def answers_of(folder):
    summary = read_summary(folder)
    return [answer(group, summary.limits) for group in grouped(merged([summary]))]


def test_the_best_for_latency_and_for_throughput_are_named_and_drawn(tmp_path, capsys, monkeypatch):
    assert not servings(answers_of(STORED))
    folder = Path(shutil.copytree(STORED, tmp_path / "results"))
    document = json.loads((folder / "summary.json").read_text())
    for row in document["rows"]:
        if row["target"] == "x86-64" and row["throughput"]:
            row["streams"], row["throughput"] = 64, 64 * row["throughput"]
    (folder / "summary.json").write_text(json.dumps(document))

    answers = answers_of(folder)
    best = {found.group.target: found.best for found in answers}
    (serving,) = servings(answers)
    assert (serving.for_latency, serving.for_throughput) == (best["host"], best["x86-64"])
    print_answers(answers)
    monkeypatch.setattr("bitsweep.report.page.figures_of", lambda _: [])
    write_report([read_summary(folder)], tmp_path)
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert all(sentence in text for sentence in serving.sentences) and "in 64 streams" in text
    (figure,) = tmp_path.glob("figures/*-throughput.svg")
    assert "inputs a second" in figure.read_text()
