"""How the page and the terminal word a row."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from bitsweep.report.stored import Line

NAMES = {name: name for name in ("sweep", "model", "target", "precision")}
NAMES |= {"variant": "passes", "batch": "batch", "status": "status", "arithmetic": "arithmetic"}
FIGURES = {
    "latency_median_ms": "median ms",
    "latency_p90_ms": "p90 ms",
    "speedup": "speedup",
    "top1": "top-1 %",
    "top1_change": "from float",
    "top5": "top-5 %",
    "agreement": "agree %",
    "snr_db": "SNR dB",
    "perplexity": "perplexity",
    "prefill_tokens_per_second": "prefill tok/s",
    "decode_tokens_per_second": "decode tok/s",
    "images": "inputs",
    "roofline_share": "roofline %",
    "size_mb": "size MB",
    "peak_memory_mb": "memory MB",
}

_FORMATS = {
    "latency_median_ms": "{:.2f}",
    "latency_p90_ms": "{:.2f}",
    "speedup": "{:.2f}x",
    "top1": "{:.1f}",
    "top1_change": "{:+z.1f}",
    "perplexity": "{:.2f}",
    "prefill_tokens_per_second": "{:.0f}",
    "decode_tokens_per_second": "{:.0f}",
    "top5": "{:.1f}",
    "agreement": "{:.1f}",
    "snr_db": "{:.1f}",
    "roofline_share": "{:.0f}",
    "size_mb": "{:.1f}",
    "peak_memory_mb": "{:.0f}",
}


def variant(line: Line) -> str:
    return str(line["passes"] or line["runtime"])


def cell(line: Line, column: str) -> str:
    if column == "variant":
        return variant(line)
    value = line.get(column)
    if value is None:
        return ""
    text = _FORMATS.get(column, "{}").format(value)
    # Two decimals would show a small model's time, or a slow one's speedup, as nothing.
    if (
        column in _FORMATS
        and column != "top1_change"
        and 0 < value < (1 if column == "size_mb" else 0.1)
    ):
        return f"{value:.2g}" + "x" * (column == "speedup")
    return text


def shown_columns(lines: Sequence[Line]) -> list[str]:
    """Those in which some row has something."""
    *first, last = NAMES
    return [
        column for column in (*first, *FIGURES, last) if any(cell(line, column) for line in lines)
    ]


def change(line: Line, base: Line, columns: Sequence[str]) -> str:
    """In the first of these columns that both have."""
    for column in columns:
        if None not in (line.get(column), base.get(column)):
            return f"{line[column] - base[column]:+z.1f}"
    return ""


def choice_name(line: Line) -> str:
    """What tells a row from the others of its model and target."""
    own = f"{line['precision']} {'with' if line['passes'] else 'on'} {variant(line)}"
    return f"{own} ({line['sweep']})" if line.get("sweep") else own


def row_name(line: Line) -> str:
    parts = line["model"], line["target"], line["precision"], variant(line), f"b{line['batch']}"
    return "/".join(parts)


def remarks(lines: Sequence[Line]) -> list[tuple[str, str]]:
    """Each distinct reason or note once, after the rows or the model that it is about."""
    subjects: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        for text in (line.get("reason"), *(line.get("notes") or "").split("; ")):
            if text:
                subjects[text].append(line)
    result, rows_of = [], Counter(line["model"] for line in lines)
    for text, about in subjects.items():
        models = dict.fromkeys(line["model"] for line in about)
        is_whole = len(about) == sum(rows_of[model] for model in models)
        result.append((", ".join(models if is_whole else map(row_name, about)), text))
    return result
