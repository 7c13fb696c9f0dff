"""bitsweep inspect."""

import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bitsweep.report.inspect.inductor import inspect_dump
from bitsweep.report.inspect.run import inspect_run, kernel_code
from bitsweep.support.errors import BitsweepError
from bitsweep.support.tables import Rows, format_table, shortened

_Table = Mapping[str, Any]
"""A run or a dump, or one of their kernels."""
_WIDEST = 44
_DUMP = "ir_post_fusion.txt"
_SLOWEST_PASSES = 3


def main(options: Namespace) -> int:
    paths = [_inspected(path) for path in filter(None, (options.path, options.other))]
    if options.kernel:
        if not all(path.is_dir() for path in paths):
            raise BitsweepError("--kernel needs a run's folder, as a dump holds no generated code.")
        print("\n".join(kernel_code(path, options.kernel) for path in paths))
        return 0
    tables: list[_Table] = [
        inspect_run(path) if path.is_dir() else inspect_dump(path) for path in paths
    ]
    if options.json:
        print(json.dumps(tables[0] if len(tables) == 1 else tables, indent=1))
    elif len(tables) == 2:
        _print_side_by_side(tables)
    else:
        (_print_run if paths[0].is_dir() else _print_dump)(tables[0])
    return 0


def _inspected(path: Path) -> Path:
    if not path.exists():
        raise BitsweepError(f"{path} does not exist. Name a run's folder, or an {_DUMP}.")
    if (path / _DUMP).is_file():
        return path / _DUMP
    return path.parent if path.suffix == ".so" else path


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _ms(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _print_rows(headings: Sequence[str], rows: Rows) -> None:
    """Only the last column is never cut short."""
    cut = ([*(shortened(str(cell), _WIDEST) for cell in cells), last] for *cells, last in rows)
    print(format_table(headings, cut))


def _print_run(table: _Table) -> None:
    for kernel in table["kernels"]:
        time = f"{_ms(kernel['ms'])} ms, " if kernel["ms"] is not None else ""
        count = kernel["calls"]
        calls = f"{count} call" + "s" * (count > 1) if count else "not called by main"
        print(f"{kernel['name']}  ({time}{calls})")
        facts = {
            "computes": " + ".join([kernel["operator"], *kernel["fused"]]),
            "tensors": kernel["tensors"],
            "how": kernel["implementation"],
            "why": kernel["reason"],
            "holds": _counted(kernel["instructions"]),
        }
        print("".join(f"    {name:9}{text}\n" for name, text in facts.items() if text), end="")
    print(f"\n{len(table['kernels'])} kernels: {_counted(table['kinds'])}")
    slowest = sorted(table["pass_seconds"], key=lambda timing: -timing["seconds"])[:_SLOWEST_PASSES]
    print(
        "slowest passes:",
        ", ".join(f"{timing['pass']} {timing['seconds']:.1f} s" for timing in slowest),
    )


def _print_dump(table: _Table) -> None:
    rows = (
        (
            kernel["name"],
            kernel["kind"],
            kernel["operator"],
            kernel["tensors"],
            " ".join(kernel["fused"]),
        )
        for kernel in table["kernels"]
    )
    _print_rows(("kernel", "kind", "operator", "writes", "fused"), rows)
    print(f"\n{sum(table['kinds'].values())} nodes at the top level: {_counted(table['kinds'])}")
    count, kinds = len(table["kernels"]), _counted(table["kernel_kinds"])
    print(f"{count} without the members of fused ones: {kinds}\n")
    by_type = (
        (name, buffers["buffers"], f"{buffers['bytes'] / 1e6:.2f}")
        for name, buffers in table["buffers_by_type"].items()
    )
    _print_rows(("type", "buffers", "MB"), by_type)
    print()
    largest = (
        (b["name"], b["dtype"] + b["shape"], f"{(b['bytes'] or 0) / 1e6:.2f}")
        for b in table["largest_buffers"]
    )
    _print_rows(("largest", "tensor", "MB"), largest)
    peak = f"{table['peak_live_bytes'] / 1e6:.2f} MB at {table['peak_at']}"
    print(f"\npeak live memory: {peak}, without the graph's inputs or any reuse in place")
    if unknown := table["buffers_of_unknown_size"]:
        print(f"{unknown} buffers have symbolic sizes, and are not counted in the bytes")


def _print_side_by_side(tables: list[_Table]) -> None:
    """Kernels meet by their operator and shape, as what is fused into them may differ."""
    sides: dict[str, tuple[list[_Table], list[_Table]]] = defaultdict(lambda: ([], []))
    for index, table in enumerate(tables):
        print(f"{'AB'[index]}: {table['source']} ({_counted(table['kinds'])})")
        for kernel in table["kernels"]:
            sides[kernel["operator"]][index].append(kernel)

    def time(kernels: list[_Table]) -> str:
        known = [kernel["ms"] for kernel in kernels if kernel.get("ms") is not None]
        return _ms(sum(known) if known else None)

    def how(kernels: list[_Table]) -> str:
        names = (kernel.get("algorithm", kernel["kind"]) for kernel in kernels)
        found = (name for kernel in kernels for name in kernel.get("instructions", ()))
        return " ".join(dict.fromkeys([*names, *found])) or "-"

    rows: list[Sequence[str]] = [
        (name, time(a), time(b), how(a), how(b)) for name, (a, b) in sides.items()
    ]
    rows.append(("in all", *(time(table["kernels"]) for table in tables), "", ""))
    _print_rows(("operator", "A ms", "B ms", "A", "B"), rows)
