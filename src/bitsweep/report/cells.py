"""How the page and the terminal word a row."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from bitsweep.results.summary import SummaryRow
from bitsweep.support.tables import format_table
from bitsweep.tasks.table import all_metrics

NAMES = {name: name for name in ("sweep", "model", "target", "precision")}
NAMES |= {"variant": "passes", "batch": "batch", "status": "status", "metric": "metric"}
NAMES |= {"arithmetic": "arithmetic"}
SCORE_COLUMNS = ("score", "score_change", "score_change_low", "score_change_high")
_FIGURES = {
    "latency_median_ms": ("median ms", "{:.2f}"),
    "latency_p90_ms": ("p90 ms", "{:.2f}"),
    "throughput": ("inputs/s", "{:.1f}"),
    "speedup": ("speedup", "{:.2f}x"),
    "score": ("score", "{:.2f}"),
    "score_change": ("change", "{:+z.2f}"),
    "score_change_low": ("95% low", "{:+z.2f}"),
    "score_change_high": ("95% high", "{:+z.2f}"),
    "top1": ("top-1 %", "{:.1f}"),
    "top1_change": ("from float", "{:+z.1f}"),
    "top5": ("top-5 %", "{:.1f}"),
    "agreement": ("agree %", "{:.1f}"),
    "snr_db": ("SNR dB", "{:.1f}"),
    "perplexity": ("perplexity", "{:.2f}"),
    "kl_divergence": ("KL", "{:.4f}"),
    "top_token_agreement": ("top token %", "{:.1f}"),
    "prefill_tokens_per_second": ("prefill tok/s", "{:.0f}"),
    "decode_tokens_per_second": ("decode tok/s", "{:.0f}"),
    "images": ("inputs", "{}"),
    "roofline_share": ("roofline %", "{:.0f}"),
    "size_mb": ("size MB", "{:.1f}"),
    "peak_memory_mb": ("memory MB", "{:.0f}"),
}
"""Each column's heading and format."""
_MOST_DECIMALS = 9


def figure_columns() -> dict[str, tuple[str, str]]:
    """Any other metric gets a column too."""
    further = {
        name: (metric.title, "{:.2f}")
        for name, metric in all_metrics().items()
        if name not in _FIGURES
    }
    return _FIGURES | further


def heading(column: str) -> str:
    return NAMES.get(column) or figure_columns()[column][0]


def variant(row: SummaryRow) -> str:
    return row.passes or row.runtime


def cell(row: SummaryRow, column: str) -> str:
    if column == "variant":
        return variant(row)
    if column.startswith("latency") and row.is_slowed:
        return "disturbed"
    if column in SCORE_COLUMNS and (value := row.get(column)) is not None:
        return f"{value:{'z' if column == 'score' else '+z'}.{_decimals(row.score)}f}"
    return format_figure(row.get(column), column)


def _decimals(score: float | None) -> int:
    """Enough for three digits of the score, since a user's metric may be of any size."""
    if not score or not math.isfinite(score):
        return 1
    return min(max(2 - math.floor(math.log10(abs(score))), 1), _MOST_DECIMALS)


def repeats_the_score(column: str, rows: Sequence[SummaryRow]) -> bool:
    return all(row.metric == column for row in rows if row.get(column) is not None)


def format_figure(value: Any, column: str) -> str:
    if value is None or column in NAMES:
        return "" if value is None else str(value)
    # Two decimals would show a small model's time, or a slow one's speedup, as nothing.
    if column != "top1_change" and 0 < value < (1 if column == "size_mb" else 0.1):
        return f"{value:.2g}x" if column == "speedup" else f"{value:.2g}"
    return (_FIGURES.get(column) or figure_columns()[column])[1].format(value)


def shown_columns(rows: Sequence[SummaryRow]) -> list[str]:
    """Those in which some row has something."""
    *first, metric, last = NAMES
    figures = [
        column
        for column in figure_columns()
        if column in _FIGURES or not repeats_the_score(column, rows)
    ]
    if not any(row.streams for row in rows):
        figures.remove("throughput")
    figures.insert(figures.index("score"), metric)
    return [column for column in (*first, *figures, last) if any(cell(row, column) for row in rows)]


def change(row: SummaryRow, base: SummaryRow, columns: Sequence[str]) -> str:
    """In the first of these columns that both have."""
    for column in columns:
        if None not in (row.get(column), base.get(column)):
            decimals = _decimals(base.score) if column == base.metric else 1
            return f"{row.get(column) - base.get(column):+z.{decimals}f}"
    return ""


def choice_name(row: SummaryRow) -> str:
    """What tells a row from the others of its model and target."""
    name = f"{row.precision} {'with' if row.passes else 'on'} {variant(row)}"
    earlier = "from an earlier sweep" if row.is_earlier else ""
    origin = ", ".join(filter(None, [row.sweep, earlier]))
    return f"{name} ({origin})" if origin else name


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def row_name(row: SummaryRow) -> str:
    parts = row.model, row.target, row.precision, variant(row), f"b{row.batch}"
    return "/".join(parts)


def remarks(rows: Sequence[SummaryRow]) -> list[tuple[str, str]]:
    """Each distinct reason or note once, after the rows or the model that it is about."""
    subjects: dict[str, list[SummaryRow]] = defaultdict(list)
    for row in rows:
        for text in (row.reason, *row.remarks):
            if text:
                subjects[text].append(row)
    result, rows_of = [], Counter(row.model for row in rows)
    for text, about in subjects.items():
        models = dict.fromkeys(row.model for row in about)
        is_whole = len(about) == sum(rows_of[model] for model in models)
        result.append((", ".join(models if is_whole else map(row_name, about)), text))
    return result


def as_table(rows: Sequence[SummaryRow], style: Literal["pipe", "latex"]) -> str:
    columns = shown_columns(rows)
    texts = ([cell(row, column) for column in columns] for row in rows)
    figures = [heading(column) for column in columns if column not in NAMES]
    return format_table(list(map(heading, columns)), texts, style, figures) + "\n"
