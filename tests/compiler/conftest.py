from dataclasses import replace

import pytest

from bitsweep.compiler.backends.cpu.instruction_sets import INSTRUCTION_SETS, PORTABLE
from bitsweep.compiler.backends.cpu.microkernels import arithmetic, signed_bytes
from bitsweep.targets.cpu_features import required_flags, resolve
from bitsweep.targets.hardware import why_not_runnable
from helpers.compiling import CPUS, Machine
from helpers.emulation import emulated_intrinsic


def _is_native(isa):
    return why_not_runnable(required_flags(resolve(CPUS[isa.name]))) is None


@pytest.fixture(
    params=[*{isa.name: isa for isa in INSTRUCTION_SETS["x86_64"]}.values(), PORTABLE],
    ids=lambda isa: isa.name + ("" if _is_native(isa) else "-emulated"),
)
def machine(request, monkeypatch):
    """Every instruction set: for real where this CPU has it, and emulated where not."""
    isa = request.param
    if _is_native(isa):
        return Machine(CPUS[isa.name])
    for module in (arithmetic, signed_bytes):
        monkeypatch.setattr(module, "_intrinsic", emulated_intrinsic)
    return Machine("host", replace(isa, name=f"{isa.name}-emulated", features=()))
