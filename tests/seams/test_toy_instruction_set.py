"""An instruction set, added by one row."""

import platform
import subprocess

import pytest

from bitsweep.compiler.backends.cpu.instruction_sets import INSTRUCTION_SETS, InstructionSet
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled, Machine
from helpers.graphs import reference, residual_network
from helpers.precisions import quantized

SSSE3 = InstructionSet(
    "ssse3",
    ("ssse3",),
    lanes=4,
    registers=16,
    byte_pairs="llvm.x86.ssse3.pmadd.ub.sw.128",
    word_pairs="llvm.x86.sse2.pmadd.wd",
)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")
def test_a_cpu_with_its_features_gets_its_instructions(tmp_path, monkeypatch):
    monkeypatch.setitem(INSTRUCTION_SETS, "x86_64", (*INSTRUCTION_SETS["x86_64"], SSSE3))
    model, x = quantized(residual_network(classes=10), tmp_path)
    result = Compiled(model, Machine("nehalem"))
    assert result.context.backend.machine == SSSE3
    result.executable.export_library(str(library := tmp_path / "model.so"))
    assert b"pmaddubsw" in subprocess.check_output(["objdump", "-d", library])
    assert relative_error([result(x)], reference(model, x)) < 0.02
