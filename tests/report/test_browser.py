"""The page in a real browser, and where the figure's labels lie."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text

from bitsweep.cli import main
from bitsweep.report.figures import _tradeoff
from bitsweep.report.groups import grouped, merged
from bitsweep.report.history import read_summary

STORED = Path(__file__).parents[1] / "stored/format-2/results/summary.json"
OVERFLOWING = """() => [document.documentElement, ...document.querySelectorAll(".scroll")]
    .filter(each => each.scrollWidth > each.clientWidth).length"""


def with_rows(folder, count):
    """Each is a little slower and more accurate than the one before."""
    document, rng = json.loads(STORED.read_text()), np.random.default_rng(0)
    first = next(row for row in document["rows"] if row.get("details"))
    names = itertools.product(
        [f"precision-{n}" for n in range(20)], [f"list-{n}" for n in range(10)]
    )
    document["rows"] = []
    for index, (precision, passes) in enumerate(itertools.islice(names, count)):
        ms, change = 2 + index / 50, rng.normal(-1, 1)
        row = {"precision": precision, "passes": passes, "model": "a-model-with-a-long-name"}
        row |= {
            "latency_median_ms": ms,
            "speedup": 9 / ms,
            "speedup_low": None,
            "speedup_high": None,
        }
        row |= {"metric": "top1", "metrics": ["top1"], "top1": 80 + change, "score": 80 + change}
        row |= {
            "score_change": change,
            "score_change_low": change - 0.5,
            "score_change_high": change + 0.25,
        }
        row |= {"top1_change": change, "kl_divergence": 0.1, "decode_tokens_per_second": 100}
        document["rows"].append(first | row)
    (folder / "summary.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize("count", [2, 200])
def test_no_table_overflows_at_either_width(tmp_path, count):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    assert main(["report", str(with_rows(tmp_path, count)), "-o", str(tmp_path / "report")]) == 0
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser, args=quiet).new_page(offline=True)
        page.goto((tmp_path / "report/report.html").as_uri())
        page.locator("summary").last.click()
        for width in (1280, 400):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_function(f"() => !({OVERFLOWING})()")
            assert page.locator("#rows tbody tr:visible").count() == count
        page.evaluate("document.querySelector('#rows').className = ''")
        assert page.evaluate(OVERFLOWING)


@pytest.mark.parametrize("count", [2, 200])
def test_the_figure_shows_paired_changes_and_no_label_covers_a_point(tmp_path, count):
    (group,) = grouped(merged([read_summary(with_rows(tmp_path, count))]))
    figure = _tradeoff(group)
    figure.draw_without_rendering()
    (axes,), (legend,) = figure.axes, figure.legends
    bars = [each for own in axes.containers for each in own.lines[2][1].get_segments()]
    expected = [(line.score_change_low, line.score_change_high) for line in group.rows]
    np.testing.assert_allclose(sorted(tuple(each[:, 1]) for each in bars), sorted(expected))
    boxes = [*map(Text.get_window_extent, axes.texts), legend.get_window_extent()]
    assert len(boxes) > 1 and all(figure.bbox.contains(*x) for box in boxes for x in box.corners())
    assert not any(a.overlaps(b) for a, b in itertools.combinations([axes.bbox, *boxes], 2))
