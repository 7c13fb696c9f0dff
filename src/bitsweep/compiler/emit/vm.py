"""Builds a module for TVM's virtual machine."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import tvm
from tvm import relax
from tvm.relax import vm_build
from tvm.target import Target

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.cuda.library import build_library
from bitsweep.compiler.emit.native.library import NativeProgram, runtime_object, threads_function
from bitsweep.compiler.emit.weights import MappedWeights
from bitsweep.compiler.ir.markers import THREADS_FUNCTION, TWIN
from bitsweep.compiler.pipeline import lower_to_calls, lower_to_machine, settings_of
from bitsweep.support.steplog import log


@dataclass
class Linked:
    """What a CPU's library holds beside TVM's own code. A GPU's has no `threads`."""

    weights: MappedWeights = field(default_factory=MappedWeights)
    program: NativeProgram | None = None
    threads: int | None = None

    def object_files(self, folder: Path, compiler: str) -> list[str]:
        files = [self.weights.object_file(folder, compiler)]
        if self.threads:
            files.append(runtime_object(self.program, self.threads, folder, compiler))
        return list(map(str, files))

    def taken_from(self, calls: tvm.IRModule, context: Context) -> tvm.IRModule:
        # Whoever listens to the workloads' markers needs the virtual machine to meet them.
        if context.plan.vm == "native" and "record_workloads" not in context.passes:
            self.program = NativeProgram.of(calls, self.weights)
            if self.program:
                calls = self.program.wrapped(calls)
            else:
                log.info("TVM's virtual machine calls the kernels, as a step depends on the data")
        # Compiled code does not find the C functions of its own library.
        if context.plan.vm != "compiled":
            calls = self.weights.taken_from(calls)
        self.threads = context.threads
        calls[THREADS_FUNCTION] = threads_function()
        return calls


def build(
    module: tvm.IRModule, context: Context, linked: Linked | None = None
) -> tvm.runtime.Executable:
    """With `linked`, a CPU's executable runs only once it is linked with that one's objects."""
    calls = lower_to_calls(module, context)
    if linked and not context.is_gpu:
        calls = linked.taken_from(calls, context)
    lowered, started = lower_to_machine(calls, context), time.perf_counter()
    with settings_of(context):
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
    if THREADS_FUNCTION in lowered:
        # It calls the library's C, which only bytecode can.
        lowered, twin[THREADS_FUNCTION] = lowered.clone(), lowered[THREADS_FUNCTION]
        del lowered[THREADS_FUNCTION]
    vm_build._vmcodegen(builder, twin, "bytecode")
    functions = vm_build._filter_tir(vm_build._vmcodegen(builder, lowered, "compiled"))
    return vm_build._vmlink(builder, target, functions)
