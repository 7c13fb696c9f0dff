"""TVM keeps CUDA as source until it is loaded, so nvcc is run here to prove that it builds."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from bitsweep.toolchain import require_nvcc, run_tool


def point_tvm_at_the_toolkit() -> None:
    os.environ.setdefault("CUDA_PATH", str(Path(require_nvcc()).resolve().parents[1]))


def cuda_source(module: Any) -> str:
    found = module._collect_from_import_tree(lambda each: each.kind == "cuda")
    return "\n".join(each.inspect_source("cuda") for each in found)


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
