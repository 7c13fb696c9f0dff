"""Builds a module as a library that TVM's virtual machine loads."""

import tvm

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.cuda.library import CudaLibrary
from bitsweep.compiler.emit.library import Library
from bitsweep.compiler.emit.native.library import CpuLibrary
from bitsweep.compiler.pipeline import lower_to_calls

_LIBRARIES: dict[str, type[Library]] = {"llvm": CpuLibrary, "cuda": CudaLibrary}
"""By the kind of TVM's target."""


def build_library(module: tvm.IRModule, context: Context) -> Library:
    return _LIBRARIES[context.target.kind.name](lower_to_calls(module, context), context)


def build(module: tvm.IRModule, context: Context) -> tvm.runtime.Executable:
    """It needs no linking. A CPU's kernels then run on TVM's machine and threads, not on ours."""
    library = _LIBRARIES[context.target.kind.name]
    return library.in_process(lower_to_calls(module, context), context)
