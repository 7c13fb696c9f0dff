"""Compiles each function by itself, so that processes share the work and libraries the results."""

import re
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tvm
from tvm import tirx
from tvm.ir import GlobalVar
from tvm_ffi import structural_walk

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit import lowering
from bitsweep.compiler.emit.cache import cached
from bitsweep.compiler.ir.graph import GENERATED
from bitsweep.compiler.pipeline import settings_of
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import fingerprint
from bitsweep.support.forking import map_in_forks
from bitsweep.support.steplog import last_line
from bitsweep.targets.toolchain import run_binutil, run_tool

_EMPTY_ARCHIVE = b"!<arch>\n"
"""It links as an object would, for a model that only passes tensors on."""


def compile_kernels(functions: tvm.IRModule, context: Context) -> list[bytes]:
    """Objects that together define the module's functions, in an order that never varies."""
    by_name = {var.name_hint: function for var, function in functions.functions_items()}
    # A compiled machine calls the kernels by name, which LLVM resolves only within one module.
    if context.plan.vm == "compiled" or any(map(_calls_another, by_name.values())):
        return [_object_of(functions, context)]
    names = sorted(by_name)
    compile_one = partial(_compile_function, context=context)
    return map_in_forks(compile_one, [by_name[name] for name in names], context.processes)


def join_objects(objects: Sequence[bytes], linker: str, path: Path) -> None:
    if not objects:
        path.write_bytes(_EMPTY_ARCHIVE)
        return
    with tempfile.TemporaryDirectory() as folder:
        parts = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for part, code in zip(parts, objects, strict=True):
            part.write_bytes(code)
        run_tool([linker, "-r", "-nostdlib", *parts, "-o", path])


def _calls_another(function: tirx.PrimFunc) -> bool:
    callees: list[GlobalVar] = []
    structural_walk(function.body, (GlobalVar, callees.append))
    return bool(callees)


def _compile_function(function: tirx.PrimFunc, context: Context) -> bytes:
    """The numbers that tell names apart depend on the rest of the model, so they are added last."""
    name = str(function.attrs["global_symbol"])
    stem = re.sub(r"\d+$" if GENERATED in function.attrs else r"\d+", "", name)
    code = _object_of(tvm.IRModule({stem: function.with_attr("global_symbol", stem)}), context)
    if stem == name:
        return code
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        path.write_bytes(code)
        symbols = f"__tvm_ffi_{stem}=__tvm_ffi_{name}", f"{stem}_compute_={name}_compute_"
        run_binutil(context.linker, "objcopy", *(f"--redefine-sym={s}" for s in symbols), path)
        return path.read_bytes()


def _object_of(module: tvm.IRModule, context: Context) -> bytes:
    """The key is the TIR itself, so it covers any generator, choice, schedule or user's pass."""

    def build() -> bytes:
        with settings_of(context), tempfile.TemporaryDirectory() as folder:
            try:
                built = tirx.build(module, context.target, lowering.PIPELINE)
            except Exception as error:
                names = ", ".join(var.name_hint for var in module.get_global_vars())
                raise BitsweepError(f"TVM cannot compile {names}: {last_line(error)}") from error
            path = Path(folder, "kernel.o")
            built.write_to_file(str(path))
            return path.read_bytes()

    if context.cache_folder is None:
        return build()
    settings = context.plan.model_dump_json(include={"opt_level", "required", "disabled"})
    sources = tvm.ir.save_json(module), str(context.target), settings, *_compiler_state()
    return cached(context.cache_folder, sources, build)


def _compiler_state() -> tuple[str, ...]:
    # A TVM that the user rebuilt keeps its version number.
    library = Path(tvm.base._LOADED_LIBS["tvm_compiler"]._name)
    return tvm.__version__, fingerprint(library), Path(lowering.__file__).read_text()
