"""The kernels of one compiled combination, from the files in its folder."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from bitsweep.errors import BitsweepError
from bitsweep.files import read_result
from bitsweep.machine_code import assembly, by_cuda_kernel, telling_instructions
from bitsweep.sweep.schema import nearest

_TYPES = re.compile(r" \(\w+ to \w+\)$")


def _code(folder: Path, compiled: dict[str, Any]) -> dict[str, str]:
    settings = compiled["settings"]
    if settings.get("cuda"):
        return by_cuda_kernel((folder / "model.ptx").read_text())
    return assembly(folder / "model.so", settings.get("linker", "g++"), compiled["functions"])


def _compiled(folder: Path) -> dict[str, Any]:
    if not (folder / "compile.json").is_file():
        raise BitsweepError(
            f"{folder} holds no compile.json. Name a folder like "
            "results/runs/MODEL/TARGET/PRECISION/PASSES/b1."
        )
    return read_result(folder / "compile.json")


def inspect_run(folder: Path) -> dict[str, Any]:
    """Costliest first, if the run was profiled."""
    compiled, profile = _compiled(folder), folder / "profile.json"
    timed = (
        {each["name"]: each for each in read_result(profile).get("kernels", [])}
        if profile.exists()
        else {}
    )
    entries, code = defaultdict(list), _code(folder, compiled)
    for entry in compiled["operators"]:
        entries[entry.get("function")].append(entry)
    kernels = [
        _kernel(name, work, next(iter(entries[name]), None), timed.get(name, {}), code[name])
        for name, work in compiled["functions"].items()
        if name in code
    ]
    reasons = {
        entry["operator"].split()[0].rpartition(".")[2]: entry["reason"] for entry in entries[""]
    }
    for kernel in kernels:
        own = (reason for operator, reason in reasons.items() if operator in kernel["name"])
        kernel["reason"] = kernel["reason"] or "; ".join(dict.fromkeys(own))
    kernels.sort(key=lambda kernel: -(kernel["ms"] or 0))
    return {
        "source": str(folder),
        "kinds": dict(Counter(kernel["kind"] for kernel in kernels)),
        "kernels": kernels,
        "pass_seconds": compiled.get("pass_seconds", []),
    }


def _kernel(
    name: str, work: dict[str, Any], entry: dict[str, Any] | None, timed: dict[str, Any], code: str
) -> dict[str, Any]:
    if entry:
        operator, *fused = _TYPES.sub("", entry["operator"]).split(" + ")
    else:
        operator, *fused = [re.sub(r"_\d*$", "", name)]
        if name.startswith("fused_"):
            spelled = re.sub(
                r"(strided|layer|expand|broadcast|nn|tir|avg|max)_",
                r"\1-",
                name.removeprefix("fused_"),
            )
            operator, *fused = (
                word.rstrip("0123456789").replace("-", "_") for word in spelled.split("_")
            )
    is_layout = work["implementation"] == "layout change"
    return {
        "name": name,
        "kind": "layout" if is_layout else "fused" if fused else "single",
        "operator": operator,
        "fused": fused,
        "tensors": work.get("tensors", ""),
        "implementation": work["implementation"],
        "reason": entry["reason"] if entry else "",
        "calls": timed.get("calls") or work.get("calls"),
        "ms": timed.get("ms"),
        "instructions": telling_instructions(code),
    }


def kernel_code(folder: Path, name: str) -> str:
    """With its TIR and CUDA source first, where dump_ir has kept them."""
    code = _code(folder, _compiled(folder))
    if not (found := next((each for each in (name, f"{name}_") if each in code), None)):
        raise BitsweepError(
            f"{folder} has no kernel {name!r}. The nearest is {nearest(name, code or ['none'])!r}."
        )
    dumps = (folder / "ir/kernels" / f"{found}{suffix}" for suffix in (".tir", ".cu"))
    return "\n".join([*(path.read_text() for path in dumps if path.exists()), code[found]])
