"""Lets a library's functions run as a native program, behind TVM's virtual machine."""

import shutil
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Self

import tvm
from tvm import relax, tirx

from bitsweep.compiler.emit.native.program import Entry, NotStraightError, Operand, entry_of
from bitsweep.compiler.emit.native.tables import HEADERS, in_c, tables
from bitsweep.compiler.emit.objects import compile_object
from bitsweep.compiler.emit.weights import WEIGHTS_MARK, MappedWeights
from bitsweep.compiler.ir.markers import THREADS_FUNCTION, TIMED, TWIN
from bitsweep.compiler.ir.ranges import Ranges
from bitsweep.results.program import Function, GivenBuffer, Program
from bitsweep.results.target import ProbedTarget

_ENTRY = Path(__file__).with_name("tvm_entry.c")
_COPY = "copy"
_SPARE_SCRATCH = 2**20
"""For what TVM's lowering adds to the kernels."""


@dataclass(frozen=True)
class NativeProgram:
    entries: dict[str, Entry]
    source: str
    functions: dict[str, Function]

    @classmethod
    def of(cls, module: tvm.IRModule, weights: MappedWeights) -> Self | None:
        """None unless every function is a straight list of calls."""
        functions = module.functions_items()
        names = sorted(var.name_hint for var, f in functions if isinstance(f, relax.Function))
        try:
            entries = {name: entry_of(module, name, weights) for name in names}
            described = {
                name: _described(number, entry, Ranges.of(module[name]))
                for number, (name, entry) in enumerate(entries.items())
            }
            return cls(entries, tables(list(entries.values()), weights.size), described)
        except NotStraightError:
            return None

    @property
    def calls(self) -> list[str]:
        """The names of those of `main`, in their order."""
        return [step.kernel or _COPY for step in self.entries["main"].steps]

    def wrapped(self, module: tvm.IRModule) -> tvm.IRModule:
        """The machine only checks the arguments and allocates the results.

        `main` is also kept in bytecode, where its kernels can be watched.
        """
        builder, result = relax.BlockBuilder(), module.clone()
        for number, (name, entry) in enumerate(self.entries.items()):
            _write(builder, name, module[name], number, entry)
            if name == "main":
                _write(builder, TIMED, module[name], number, entry)
        wrappers = tvm.transform.Sequential(
            [relax.transform.RemovePurityChecking(), relax.transform.CallTIRRewrite()]
        )(builder.get())
        result[TWIN] = module["main"].with_attr("global_symbol", TWIN)
        for var, function in relax.transform.LowerAllocTensor()(wrappers).functions_items():
            result[var.name_hint] = relax.utils.copy_with_new_vars(function)
        return result

    def record(self, weights: MappedWeights, digest: str, probed: ProbedTarget) -> Program:
        return Program(
            settings={},
            code_digest=digest,
            linker=probed.linker,
            qemu=probed.qemu,
            runtime={each.name: each.read_text() for each in HEADERS},
            tables=self.source,
            functions=self.functions,
            scratch_bytes=_SPARE_SCRATCH + max(x.scratch_bytes for x in self.entries.values()),
            weights_mark=WEIGHTS_MARK,
            weights_bytes=weights.size,
        )


def runtime_object(
    program: NativeProgram | None, threads: int, folder: Path, compiler: str
) -> Path:
    """Without a program, it only lends its threads to the kernels that the machine calls."""
    source = program.source if program else tables([], 0)
    (folder / "program.h").write_text(f"{source}enum {{ COMPILED_THREADS = {threads} }};\n")
    for header in HEADERS:
        shutil.copy(header, folder)
    return compile_object(compiler, _ENTRY, folder)


def threads_function() -> relax.Function:
    builder, count = relax.BlockBuilder(), relax.Var("count", relax.AnyType())
    with builder.function(THREADS_FUNCTION, [count], pure=False):
        setter = relax.ExternFunc(f"bitsweep_{THREADS_FUNCTION}")
        call = tvm.ir.Call(setter, [count], ty_args=[relax.AnyType()])
        builder.emit_func_output(builder.emit(call))
    return builder.get()[THREADS_FUNCTION]


def _described(number: int, entry: Entry, ranges: Ranges) -> Function:
    def buffer(own: Operand) -> GivenBuffer:
        usual, high = (
            [ranges.size(x, which) or 0 for x in own.shape] for which in ("usual", "high")
        )
        return GivenBuffer(
            dtype=own.dtype,
            item_bytes=(item := tvm.DataType(own.dtype).itemsize),
            sizes=[in_c(size, entry.open_sizes) for size in own.shape],
            usual=usual,
            largest_bytes=item * prod(high),
        )

    return Function(
        number=number,
        open_sizes=[ranges.variables[each] for each in entry.open_sizes],
        buffers=list(map(buffer, (*entry.parameters, *entry.outputs))),
        parameters=len(entry.parameters),
        results=entry.results,
    )


def _write(
    builder: relax.BlockBuilder, name: str, function: relax.Function, number: int, entry: Entry
) -> None:
    types = [relax.TensorType(each.shape, each.dtype) for each in entry.outputs]
    if name == TIMED:
        types.append(relax.TensorType([len(entry.steps)], "float64"))
    given = list(function.params)
    with builder.function(name, list(function.params)):
        arguments = relax.Tuple([tirx.const(number, "int64"), *entry.open_sizes, *given])
        called = "bitsweep_time" if name == TIMED else "bitsweep_run"
        if types:
            both = builder.emit(
                relax.call_dps_packed(called, arguments, types if types[1:] else types[0])
            )
            given += [builder.emit(both[i]) for i in range(len(types))] if types[1:] else [both]
        results = [given[index] for index in entry.results]
        is_tuple = isinstance(function.ret_ty, tvm.ir.TupleType)
        builder.emit_func_output(
            given[-1] if name == TIMED else relax.Tuple(results) if is_tuple else results[0]
        )
