"""The backends. Nothing else outside them knows one by name."""

from tvm.target import Target

from bitsweep.compiler.backends.cpu.backend import Cpu
from bitsweep.compiler.backends.cpu.isa.table import instruction_set_of
from bitsweep.compiler.backends.cuda.backend import Cuda, gpu_target
from bitsweep.compiler.backends.cuda.grid import Gpu
from bitsweep.compiler.backends.interface import Backend
from bitsweep.compiler.ir.layout import USUAL_BLOCK
from bitsweep.targets.settings import Llvm


def backend_for(target: Target, threads: int, block: int = USUAL_BLOCK) -> Backend:
    if target.kind.name == "cuda":
        return Cuda(Gpu(str(target.attrs["arch"])), threads, block)
    return Cpu(instruction_set_of(target, block), threads, block)


def tvm_target(llvm: Llvm, cuda: str | None) -> Target:
    # Our kernels are already vectorized. LLVM would go on to their index arithmetic, and slow it.
    host = Target({**llvm, "cl-opt": ["-vectorize-slp:bool=false"]})
    return gpu_target(cuda, host) if cuda else host
