"""TVM keeps CUDA as source until it is loaded, so nvcc is run here to prove that it builds."""

import os
import tempfile
from pathlib import Path

from tvm.target import Target

from bitsweep.targets.toolchain import require_nvcc, run_tool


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
