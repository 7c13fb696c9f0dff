"""Builds a module for TVM's virtual machine."""

import time

import tvm
from tvm import relax
from tvm.relax import vm_build
from tvm.target import Target

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.cuda.library import build_library
from bitsweep.compiler.emit.weights import MappedWeights
from bitsweep.compiler.pipeline import lower, settings_of

TWIN = "main_in_bytecode"


def build(
    module: tvm.IRModule, context: Context, mapped: MappedWeights | None = None
) -> tvm.runtime.Executable:
    """With `mapped`, a CPU's executable runs only once it is linked with that one's object file."""
    lowered, started = lower(module, context), time.perf_counter()
    with settings_of(context):
        if mapped and not context.is_gpu:
            lowered = mapped.taken_from(lowered)
        if context.is_gpu:
            executable = build_library(lowered, context)
        elif context.plan.vm == "compiled":
            executable = _build_with_bytecode_twin(lowered, context.target)
        else:
            executable = relax.build(lowered, context.target, relax_pipeline=None)
    context.pass_seconds.append(
        ("code", "TIR lowering and code generation", time.perf_counter() - started)
    )
    return executable


def _build_with_bytecode_twin(lowered: tvm.IRModule, target: Target) -> tvm.runtime.Executable:
    """Only bytecode can be watched. Its `main` shares the compiled one's kernels and weights."""
    twin, builder = vm_build._filter_tir(lowered) or tvm.IRModule(), relax.ExecBuilder()
    twin[TWIN] = lowered["main"].with_attr("global_symbol", TWIN)
    vm_build._vmcodegen(builder, twin, "bytecode")
    functions = vm_build._filter_tir(vm_build._vmcodegen(builder, lowered, "compiled"))
    return vm_build._vmlink(builder, target, functions)
