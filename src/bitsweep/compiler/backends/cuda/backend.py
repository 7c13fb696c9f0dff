"""The CUDA backend, and the table of its algorithms."""

from functools import cache
from typing import Any

from tvm import tirx

from bitsweep.compiler.backends.cuda import pointwise, tiled
from bitsweep.compiler.backends.cuda.grid import Gpu
from bitsweep.compiler.backends.cuda.nvcc import to_ptx
from bitsweep.compiler.backends.cuda.writer import CudaWriter
from bitsweep.compiler.backends.interface import Backend, Quantizing, Signature
from bitsweep.compiler.backends.vectors import body, prim_func
from bitsweep.compiler.ir.kernel import Choice
from bitsweep.compiler.ir.layout import Layout

ALGORITHMS = {"tiled": tiled.ALGORITHM, "window": pointwise.ALGORITHM}


class Cuda(Backend):
    machine: Gpu
    algorithms, kernel_noun, packs_integers = ALGORITHMS, "CUDA kernel", False

    def function(self, signature: Signature, choice: Choice) -> tirx.PrimFunc:
        return _function(signature, choice, self.machine)

    def pack(
        self, shape: tuple[int, ...], dtype: str, layout: Layout, how: Quantizing
    ) -> tirx.PrimFunc:
        return pointwise.pack(shape, dtype, layout, how, self.machine.is_real)

    def unpack(self, shape: tuple[int, ...], dtype: str, layout: Layout) -> tirx.PrimFunc:
        return pointwise.unpack(shape, dtype, layout, self.machine.is_real)

    def source(self, built: Any) -> tuple[str, str]:
        found = built._collect_from_import_tree(lambda each: each.kind == "cuda")
        return ".cu", "\n".join(each.inspect_source("cuda") for each in found)

    def portable_code(self, built: Any) -> str:
        return to_ptx(self.source(built)[1], self.machine.name)


@cache
def _function(signature: Signature, choice: Choice, gpu: Gpu) -> tirx.PrimFunc:
    with prim_func() as builder:
        writer = CudaWriter(signature)
        with body():
            ALGORITHMS[choice.algorithm].emit(writer, signature.kernel, choice, gpu)
    return builder.get()
