"""Builds a CPU's library, whose entries run as a program behind TVM's virtual machine."""

import shutil
from pathlib import Path

import tvm
from tvm import relax
from tvm.relax import vm_build
from tvm.target import Target

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.library import Library, generating_code
from bitsweep.compiler.emit.native.constants import MappedConstants
from bitsweep.compiler.emit.native.launcher import ALIGNMENT, HEADERS, CpuLauncher, tables
from bitsweep.compiler.emit.objects import compile_object
from bitsweep.compiler.emit.wrappers import call_entry, dimensions_of, wrap_entry, wrap_tool
from bitsweep.compiler.ir.dumps import dump_code
from bitsweep.compiler.ir.markers import THREADS_FUNCTION, TIMED, TWIN
from bitsweep.compiler.pipeline import lower_to_machine
from bitsweep.program.entries import state_allocators
from bitsweep.program.planner import plan_program
from bitsweep.program.sizes import NotStraightError
from bitsweep.program.tables import TABLES_FILE
from bitsweep.program.weights import WeightStore
from bitsweep.results.program import KERNELS_FILE, LINKAGE_FILE, Linkage, Program
from bitsweep.results.target import ProbedTarget
from bitsweep.support.steplog import log
from bitsweep.targets.machine_code import assembly

_ENTRY = Path(__file__).with_name("tvm_entry.c")
_TVM_OBJECT = "lib0.o"
_NO_KERNELS = b"!<arch>\n"
"""An empty archive, which links as an object would, for a model that only passes tensors on."""


class CpuLibrary(Library):
    def __init__(self, calls: tvm.IRModule, context: Context) -> None:
        self._context, weights = context, WeightStore(ALIGNMENT)
        self._constants = MappedConstants(weights)
        self.program = _planned(calls, context, weights)
        self.watched = TWIN if self.program or context.plan.vm == "compiled" else "main"
        module = _with_allocators(calls)
        for name, function in _wrappers(calls, self.program).items():
            module[name] = function
        # Compiled code does not find the C functions of its own library.
        if context.plan.vm != "compiled":
            module = self._constants.taken_from(module)
        self.executable = _machine(module, context)

    @classmethod
    def in_process(cls, calls: tvm.IRModule, context: Context) -> tvm.runtime.Executable:
        return _machine(_with_allocators(calls), context)

    def object_files(self, folder: Path) -> list[Path]:
        # Without a program, the runtime only lends its threads to the machine's kernels.
        source, threads = tables(self.program or Program(entries={})), self._context.threads
        (folder / TABLES_FILE).write_text(f"{source}enum {{ COMPILED_THREADS = {threads} }};\n")
        for header in HEADERS:
            shutil.copy(header, folder)
        compiler = self._context.linker
        weights = self._constants.object_file(folder, compiler)
        return [weights, compile_object(compiler, _ENTRY, folder)]

    def write_companions(
        self, path: Path, scratch: Path, digest: str, probed: ProbedTarget
    ) -> None:
        if not self.program:
            return
        kernels = scratch / _TVM_OBJECT
        code = kernels.read_bytes() if kernels.exists() else _NO_KERNELS
        path.with_name(KERNELS_FILE).write_bytes(code)
        runtime = {header.name: header.read_text() for header in HEADERS}
        Linkage(
            settings={}, code_digest=digest, linker=probed.linker, qemu=probed.qemu, runtime=runtime
        ).write(path.with_name(LINKAGE_FILE))

    def dump_code(self, path: Path, folder: Path) -> None:
        dump_code(assembly(path, self._context.linker, self._context.work), folder, ".s")


def _planned(calls: tvm.IRModule, context: Context, weights: WeightStore) -> Program | None:
    # Whoever listens to the workloads' markers needs the virtual machine to meet them.
    if context.plan.vm != "native" or "record_workloads" in context.passes:
        return None
    try:
        return plan_program(calls, dimensions_of, weights, CpuLauncher(calls))
    except NotStraightError:
        log.info("TVM's virtual machine calls the kernels, as a step depends on the data")
        return None


def _with_allocators(calls: tvm.IRModule) -> tvm.IRModule:
    module = calls.clone()
    module.update(relax.transform.LowerAllocTensor()(state_allocators(calls)))
    return module


def _wrappers(calls: tvm.IRModule, program: Program | None) -> dict[str, relax.Function]:
    """They replace the entries. `main` is also kept in bytecode, where it can be watched."""
    builder, main = relax.BlockBuilder(), calls["main"]
    wrap_tool(builder, THREADS_FUNCTION, 1)
    if not program:
        return {THREADS_FUNCTION: builder.get()[THREADS_FUNCTION]}
    for name in program.entries:
        wrap_entry(builder, calls[name], program, name)
    with builder.function(TIMED, list(main.params), pure=False):
        seconds = relax.TensorType([len(program.main.steps)], "float64")
        values = call_entry(builder, main, program, "main", "bitsweep_time", seconds)
        builder.emit_func_output(values[-1])
    lowering = relax.transform.CallTIRRewrite(), relax.transform.LowerAllocTensor()
    lowered = tvm.transform.Sequential(lowering)(builder.get())
    functions = {
        var.name_hint: relax.utils.copy_with_new_vars(function)
        for var, function in lowered.functions_items()
    }
    return {**functions, TWIN: main.with_attr("global_symbol", TWIN)}


def _machine(calls: tvm.IRModule, context: Context) -> tvm.runtime.Executable:
    lowered = lower_to_machine(calls, context)
    with generating_code(context):
        if context.plan.vm == "compiled":
            return _build_with_bytecode_twin(lowered, context.target)
        return relax.build(lowered, context.target, relax_pipeline=None)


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
