from dataclasses import replace

import pytest

from bitsweep.compiler.kernels.cpu import arithmetic
from bitsweep.compiler.kernels.cpu.isa import INSTRUCTION_SETS
from bitsweep.hardware import why_not_runnable
from bitsweep.measure.cpu_features import required_flags, resolve
from support.compiling import CPUS, Machine
from support.emulation import emulated_intrinsic


def _is_native(isa):
    return why_not_runnable(required_flags(resolve(CPUS[isa.name]))) is None


@pytest.fixture(
    params=INSTRUCTION_SETS, ids=lambda isa: isa.name + ("" if _is_native(isa) else "-emulated")
)
def machine(request, monkeypatch):
    """Every instruction set: for real where this CPU has it, and emulated where not."""
    isa = request.param
    if _is_native(isa):
        return Machine(CPUS[isa.name])
    monkeypatch.setattr(arithmetic, "_intrinsic", emulated_intrinsic)
    return Machine("host", replace(isa, name=f"{isa.name}-emulated"))
