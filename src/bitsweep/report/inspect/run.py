"""The kernels of one compiled combination, from the files in its folder."""

from collections import Counter
from pathlib import Path
from typing import TypedDict

from bitsweep.results.compilation import Compilation, PassTime, Work
from bitsweep.results.library import read_info
from bitsweep.results.measurements import KernelTime, Profile
from bitsweep.support.errors import BitsweepError, nearest
from bitsweep.targets.machine_code import assembly, ptx_listing, telling_instructions


class InspectedKernel(TypedDict):
    name: str
    kind: str
    operator: str
    fused: list[str]
    tensors: str
    implementation: str
    algorithm: str
    reason: str
    calls: int
    ms: float | None
    instructions: dict[str, int]


class InspectedRun(TypedDict):
    """As `--json` prints it."""

    source: str
    kinds: dict[str, int]
    kernels: list[InspectedKernel]
    pass_seconds: list[PassTime]


def _code(folder: Path, compiled: Compilation) -> dict[str, str]:
    ptx = folder / "model.ptx"
    if ptx.exists():
        program = read_info(folder / "model.so").program
        steps = program.steps if program else []
        launchers = {launch.kernel: step.function for step in steps for launch in step.launches}
        return ptx_listing(ptx.read_text(), launchers)
    return assembly(folder / "model.so", compiled.settings.get("linker", "g++"), compiled.functions)


def _compiled(folder: Path) -> Compilation:
    if not (folder / "compile.json").is_file():
        raise BitsweepError(
            f"{folder} holds no compile.json. Name a folder like "
            "results/runs/MODEL/TARGET/PRECISION/PASSES/b1."
        )
    return Compilation.read(folder / "compile.json")


def inspect_run(folder: Path) -> InspectedRun:
    """Costliest first, if the run was profiled."""
    compiled, profile = _compiled(folder), folder / "profile.json"
    timed = (
        {kernel.name: kernel for kernel in Profile.read(profile).kernels}
        if profile.exists()
        else {}
    )
    kernels = [
        _kernel(name, compiled.functions[name], timed.get(name), code)
        for name, code in _code(folder, compiled).items()
        if name in compiled.functions
    ]
    return {
        "source": str(folder),
        "kinds": dict(Counter(kernel["kind"] for kernel in kernels)),
        "kernels": sorted(kernels, key=lambda kernel: -(kernel["ms"] or 0)),
        "pass_seconds": compiled.pass_seconds,
    }


def _kernel(name: str, work: Work, timed: KernelTime | None, code: str) -> InspectedKernel:
    operator, *fused = work.operators or [name]
    return {
        "name": name,
        "kind": "layout" if work.kind == "layout" else "fused" if fused else "single",
        "operator": operator,
        "fused": fused,
        "tensors": work.tensors,
        "implementation": work.implementation,
        "algorithm": work.algorithm or work.implementation,
        "reason": work.reason,
        "calls": timed.calls if timed else work.calls,
        "ms": timed.ms if timed else None,
        "instructions": telling_instructions(code),
    }


def kernel_code(folder: Path, name: str) -> str:
    """With its TIR and CUDA source first, where dump_ir has kept them."""
    code = _code(folder, _compiled(folder))
    if not (found := next((symbol for symbol in (name, f"{name}_") if symbol in code), None)):
        raise BitsweepError(
            f"{folder} has no kernel {name!r}. The nearest is {nearest(name, code or ['none'])!r}."
        )
    dumps = (folder / "ir/kernels" / f"{found}{suffix}" for suffix in (".tir", ".cu"))
    return "\n".join([*(path.read_text() for path in dumps if path.exists()), code[found]])
