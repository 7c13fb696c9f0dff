"""A CPU's step is a call of a compiled function, whose parallel loops the session divides."""

from collections.abc import Mapping
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.ir import Expr, Var
from tvm_ffi import structural_map, structural_walk

from bitsweep.program.planner import Arena, Launcher
from bitsweep.program.sizes import in_tvm, size_of
from bitsweep.program.tables import TYPES_HEADER, Tables, braced
from bitsweep.program.weights import WEIGHTS_SYMBOL
from bitsweep.results.program import COPY, Program, Size, Step

ALIGNMENT = 64
HEADERS = [Path(__file__).with_name(name) for name in ("session.h", "pool.h", "cpus.h")]
HEADERS.append(TYPES_HEADER)
_SPARE_SCRATCH = 2**20
"""For what TVM's lowering adds to the kernels."""


class CpuLauncher(Launcher):
    scratch_bytes = _SPARE_SCRATCH

    def __init__(self, module: tvm.IRModule) -> None:
        self._module = module
        self._loops_and_buffers = cache(lambda name: _loops_and_buffers(module[name]))

    def complete(self, step: Step, arena: Arena) -> None:
        if step.function == COPY:
            return
        known = _sizes_in(self._module[step.function], step, arena.dimensions)
        loops, buffers = self._loops_and_buffers(step.function)
        step.loops = [_in_terms_of(known, length, arena.dimensions) for length in loops]
        scratch = _SPARE_SCRATCH
        for buffer in buffers:
            shape = (_in_terms_of(known, size, arena.dimensions) for size in buffer.shape)
            item_bytes = tvm.DataType(str(buffer.dtype)).itemsize
            scratch += prod(map(arena.largest, shape)) * item_bytes + ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, scratch)


def tables(program: Program) -> str:
    functions = dict.fromkeys(step.function for step in program.steps if step.function != COPY)
    kernels = {name: f"kernel{number}" for number, name in enumerate(functions)}

    def add_calls(written: Tables, step: Step) -> None:
        loops = written.position_of(step.loops), len(step.loops)
        written.add_call(braced(kernels.get(step.function, "NULL"), *loops), step.operands)

    declarations = "".join(
        f"int {kernel}(void *, Value *, int32_t, Value *) "
        f'__asm__(SYMBOL_PREFIX "__tvm_ffi_{name}");\n'
        for name, kernel in kernels.items()
    )
    return f"""\
/* What this model calls, and where its tensors lie. */
#include "{HEADERS[0].name}"

extern const char {WEIGHTS_SYMBOL}[] __attribute__((visibility("hidden")));
{declarations}
{Tables(program, add_calls).source(WEIGHTS_SYMBOL)}"""


def _sizes_in(function: tirx.PrimFunc, step: Step, dimensions: list[Var]) -> dict[Var, Expr]:
    """What each of the function's variables is in this call."""
    known = {}
    for parameter, operand in zip(function.params, step.operands, strict=True):
        shape = getattr(parameter.ty, "shape", [parameter])
        for variable, size in zip(shape, operand.shape, strict=True):
            if isinstance(variable, Var):
                is_fixed = isinstance(size, int)
                known[variable] = (
                    tirx.const(size, "int64") if is_fixed else in_tvm(size, dimensions)
                )
    return known


def _loops_and_buffers(function: tirx.PrimFunc) -> tuple[list[Expr], list[Any]]:
    """The lengths of its parallel loops, in their order, and all that it allocates."""
    lengths: list[Expr] = []
    buffers: list[Any] = []

    def visit(loop: tirx.For) -> None:
        if loop.kind == tirx.ForKind.PARALLEL:
            lengths.append(loop.extent)

    visitors = [
        (tirx.For, visit),
        (tirx.AllocBuffer, lambda allocation: buffers.append(allocation.buffer)),
        (s_tir.SBlock, lambda block: buffers.extend(block.alloc_buffers)),
    ]
    structural_walk(function.body, visitors)
    return lengths, buffers


def _in_terms_of(known: Mapping[Var, Expr], length: Expr, dimensions: list[Var]) -> Size:
    """0 where the operands' shapes do not tell it."""
    if isinstance(length, tirx.IntImm):
        return int(length)
    read: list[Var] = []
    structural_walk(length, (Var, read.append))
    if any(var not in known for var in read):
        return 0
    return size_of(structural_map(length, (Var, known.__getitem__)), dimensions)
