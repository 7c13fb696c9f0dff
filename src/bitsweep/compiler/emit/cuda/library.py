"""Links a program into a library that TVM's virtual machine loads like any other."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.cuda.program import program_of
from bitsweep.compiler.emit.cuda.tables import IMAGE, SESSION, WEIGHTS, tables
from bitsweep.compiler.emit.objects import compile_object
from bitsweep.compiler.passes.generate.add_generation import new_cache
from bitsweep.results.cuda import CudaProgram, Placed
from bitsweep.results.decoder import Decoder
from bitsweep.targets import nvcc

_ENTRY = Path(__file__).with_name("tvm_entry.cc")
_TOOLS = {"use_driver": 1, "run_launches": 3, "read_memory": 3, "write_memory": 3}
"""With how many arguments each takes."""


def build_library(lowered: tvm.IRModule, context: Context) -> tvm.runtime.Executable:
    """Leaves the program and its PTX in the context."""
    program, weights = program_of(lowered, context)
    image = nvcc.build_image(program.source, program.arch)
    context.program, context.ptx = program, image.ptx
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / IMAGE).write_bytes(image.fatbin)
        (folder / WEIGHTS).write_bytes(weights)
        (folder / "program.h").write_text(tables(program, context.decoder))
        shutil.copy(SESSION, folder)
        compiled = compile_object(context.linker, _ENTRY, folder)
        entries = tvm.runtime.load_static_library(str(compiled), [])
    wrappers = _wrappers(program, context.decoder).with_attr("external_mods", [entries])
    with context.target.host:
        return relax.build(wrappers, context.target.host)


def _type_of(tensor: Placed) -> relax.TensorType:
    return relax.TensorType(tensor.shape, tensor.dtype)


def _wrappers(program: CudaProgram, decoder: Decoder | None) -> tvm.IRModule:
    """The machine checks the arguments and allocates the results."""
    builder, main = relax.BlockBuilder(), program.entries["main"]

    def write(name: str, entry: str, types: list[Any], results: list[Placed], *kept: int) -> None:
        arguments = [relax.Var(f"input{index}", each) for index, each in enumerate(types)]
        outputs = list(map(_type_of, results))
        with builder.function(name, arguments):
            own = outputs if outputs[1:] else outputs[0]
            result = builder.emit(relax.call_dps_packed(f"bitsweep_{entry}", arguments, own))
            builder.emit_func_output([result, *(arguments[i] for i in kept)] if kept else result)

    write("main", "run", list(map(_type_of, main.inputs)), main.results)
    if decoder:
        logits, first = program.entries["decode"].results, relax.TensorType([1], "int64")
        cache = relax.TensorType(decoder.cache_shape, "float32")
        for name, rows in (("prefill", tirx.Var("n", "int64")), ("decode", 1)):
            tokens = relax.TensorType([1, rows], "int64")
            write(name, "extend_cache", [tokens, first, cache], logits, 2)
        tokens = relax.TensorType([1, tirx.Var("n", "int64")], "int64")
        write("extend", "extend_own_cache", [tokens, first], logits)
        builder.add_func(new_cache(decoder), "new_cache")
    for name, count in _TOOLS.items():
        arguments = [relax.Var(f"input{index}", relax.AnyType()) for index in range(count)]
        with builder.function(name, arguments, pure=False):
            entry = relax.ExternFunc(f"bitsweep_{name}")
            call = tvm.ir.Call(entry, arguments, ty_args=[relax.AnyType()])
            builder.emit_func_output(builder.emit(call))
    return builder.get()
