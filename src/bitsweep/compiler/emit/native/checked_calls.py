"""Compares a program's calls with its functions' parameters now, in place of at every run.

TVM's own checks are a third of a kernel's code, and take LLVM as long as a small kernel does.
"""

import tvm
from tvm import tirx
from tvm_ffi import structural_walk

from bitsweep.compiler.emit.lowering import UNCHECKED
from bitsweep.compiler.ir.graph import parameter_types
from bitsweep.results.program import Program


def without_needless_checks(functions: tvm.IRModule, program: Program) -> tvm.IRModule:
    """A function keeps its checks unless every call has just the shapes and types that it takes."""
    given: dict[str, list[object]] = {}
    for step in program.steps:
        types = [(tuple(operand.shape), operand.dtype) for operand in step.operands]
        given.setdefault(step.function, []).append(types)
    result = functions.clone()
    for var, function in functions.functions_items():
        calls, taken = given.get(var.name_hint), parameter_types(function)
        if calls and all(types == taken for types in calls) and not _has_assertion(function):
            result[var] = function.with_attr(UNCHECKED, True)
    return result


def _has_assertion(function: tirx.PrimFunc) -> bool:
    """TVM would drop it with its own."""
    assertions: list[tirx.AssertStmt] = []
    structural_walk(function.body, (tirx.AssertStmt, assertions.append))
    return bool(assertions)
