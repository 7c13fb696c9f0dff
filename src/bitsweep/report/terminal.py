"""The table that ends a sweep."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bitsweep.report.cells import cell, remarks
from bitsweep.report.groups import drift_warning, grouped
from bitsweep.report.stored import Line
from bitsweep.sweep import paths

_NAMES = {
    "model": "model",
    "target": "target",
    "precision": "precision",
    "variant": "passes",
    "batch": "batch",
    "status": "status",
}
_FIGURES = {
    "latency_median_ms": "ms",
    "speedup": "speedup",
    "top1": "top-1",
    "agreement": "agree",
    "snr_db": "SNR dB",
    "perplexity": "perplexity",
    "prefill_tokens_per_second": "prefill tok/s",
    "decode_tokens_per_second": "decode tok/s",
    "size_mb": "MB",
    "arithmetic": "arithmetic",
}
_UNLIMITED = 10_000


def print_table(lines: Sequence[Line]) -> None:
    figures = {k: v for k, v in _FIGURES.items() if any(line.get(k) is not None for line in lines)}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0), show_edge=False)
    for column, heading in {**_NAMES, **figures}.items():
        table.add_column(heading, justify="left" if column in (*_NAMES, "arithmetic") else "right")
    for line in lines:
        cells = (Text(cell(line, column)) for column in (*_NAMES, *figures))
        table.add_row(*cells, style="red" if line["status"] == "failed" else None)
    # A narrow terminal wraps the lines; it must not cut a figure short.
    console = Console(width=_UNLIMITED, markup=False, highlight=False, emoji=False)
    console.print()
    console.print(table)
    console.print("\nspeedup is against ONNX Runtime on the float model; agree is with that model.")
    for text in drift_warning(grouped([{**line, "sweep": ""} for line in lines])):
        console.print(text)
    for subject, text in remarks(lines):
        console.print(f"{subject}: {text}")
    console.print(f"Full results: {paths.SUMMARY} and {paths.REPORT}")
