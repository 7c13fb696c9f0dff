"""What explains a compiled row, as far as the report shows it, so that a summary stands alone."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitsweep.files import read_result
from bitsweep.sweep import paths
from bitsweep.sweep.rows import Row

_KERNELS, _LAYERS, _CURVE_POINTS = 8, 5, 40
_CHECK_KEYS = ("method", "error", "kernel_results", "confirmed_results", "float64_norms")
_KERNEL_KEYS = ("name", "calls", "ms", "bound", "roofline_share", "implementation")


def details_of(
    row: Row,
    compiled: Mapping[str, Any],
    profile: Mapping[str, Any],
    verified: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    kernels, target = profile.get("kernels", []), read_result(Path(row.path(paths.PROBE.output)))
    by_kind: Counter[str] = Counter()
    for kernel in kernels:
        by_kind[kind_of_kernel(kernel)] += kernel["ms"]
    peaks = profile.get("peaks") or {}
    return {
        "library": row.artifact_file(),
        "passes": compiled["settings"].get("passes", []),
        "instruction_set": compiled.get("instruction_set"),
        "target_flags": target.get("cpu_flags", []),
        "peaks": peaks.get("operations_per_second", {}),
        "bandwidth": [level["bytes_per_second"] for level in peaks.get("bandwidth", [])],
        "kernel_ms": profile.get("kernel_ms"),
        "ms_by_kind": dict(by_kind),
        "memory_bound_ms": sum(each["ms"] for each in kernels if each.get("bound") == "memory"),
        "operations": sum(each.get("needed_operations", 0) for each in kernels),
        "bytes": sum(each.get("bytes", 0) for each in kernels),
        "kernels": [{key: each.get(key) for key in _KERNEL_KEYS} for each in kernels[:_KERNELS]],
        "check": {key: (verified or {}).get(key) for key in _CHECK_KEYS},
        "layers": _noisiest_layers(row),
        "tuning": _tuning_curve(row),
    }


def kind_of_kernel(kernel: Mapping[str, Any]) -> str:
    """TVM names a fused function after its operators, which is all that tells what is in it."""
    how = kernel.get("implementation", "")
    if (
        "quantize" in kernel["name"]
        and "matmul" not in kernel["name"]
        and "conv" not in kernel["name"]
    ):
        return "conversion"
    return "layout" if how == "layout change" else "generic" if how.startswith("TVM") else "kernels"


def _table(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8", errors="replace") as file:
        return list(csv.DictReader(file))


def _noisiest_layers(row: Row) -> list[dict[str, Any]]:
    table = _table(Path(row.source_onnx()).with_name("layers.csv")) if row.is_quantized else []
    layers: list[dict[str, Any]] = [
        {"layer": line.get("known_as") or line["layer"], "share": float(line["sensitivity"])}
        for line in table
        if line.get("sensitivity")
    ]
    return sorted(layers, key=lambda layer: -layer["share"])[:_LAYERS]


def _tuning_curve(row: Row) -> list[tuple[int, float]]:
    table = _table(Path(row.path(paths.TUNING_NOTEBOOK), "progress.csv")) if row.is_tuned else []
    points = [
        (int(line["trial"]), float(ms)) for line in table if (ms := line.get("estimated_model_ms"))
    ]
    return points[:: len(points) // _CURVE_POINTS + 1] + points[-1:]
