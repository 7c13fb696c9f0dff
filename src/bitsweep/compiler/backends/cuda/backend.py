"""The CUDA backend, and the table of its algorithms."""

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from tvm import tirx
from tvm.target import Target

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cuda import pointwise, tiled
from bitsweep.compiler.backends.cuda.grid import Gpu
from bitsweep.compiler.backends.cuda.writer import CudaWriter
from bitsweep.compiler.backends.interface import Backend, Quantizing, Signature
from bitsweep.compiler.ir.kernel import Choice
from bitsweep.compiler.ir.layout import Layout
from bitsweep.targets.toolchain import require_nvcc, run_tool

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
    with V.prim_func() as builder:
        writer = CudaWriter(signature)
        with V.body():
            ALGORITHMS[choice.algorithm].emit(writer, signature.kernel, choice, gpu)
    return builder.get()


def gpu_target(arch: str, host: Target) -> Target:
    os.environ.setdefault("CUDA_PATH", str(Path(require_nvcc()).resolve().parents[1]))
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 * 1024}
    return Target({"kind": "cuda", "arch": arch, **limits}, host=host)


def to_ptx(source: str, arch: str) -> str:
    """The PTX is assembled too, as only that checks registers and shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        code, ptx = Path(folder, "model.cu"), Path(folder, "model.ptx")
        code.write_text(source)
        run_tool([require_nvcc(), f"-arch={arch}", "-O3", "-ptx", code, "-o", ptx])
        run_tool(
            [require_nvcc(), f"-arch={arch}", "-cubin", ptx, "-o", Path(folder, "model.cubin")]
        )
        return ptx.read_text()
