"""How nvcc builds a library's kernels: machine code for one GPU, and PTX for later ones."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from bitsweep.support.errors import BitsweepError
from bitsweep.targets.toolchain import require_nvcc, run_tool


class Image(NamedTuple):
    """`ptx` is what the machine code in `fatbin` was assembled from."""

    fatbin: bytes
    ptx: str


def capability_of(arch: str) -> int:
    return int(re.sub(r"\D", "", arch))


def require_arch(arch: str) -> None:
    """Each release of nvcc drops old architectures and adds new ones."""
    nvcc = require_nvcc()
    known = sorted(run_tool([nvcc, "--list-gpu-code"]).split(), key=capability_of)
    if capability_of(arch) not in map(capability_of, known):
        raise BitsweepError(
            f"{nvcc} cannot compile for {arch}, only for {', '.join(known)}. Set the target's "
            f"`cuda` to one of those, or CUDA_PATH to a toolkit that has {arch}."
        )


def _own_code(arch: str) -> str:
    """Only code for sm_90a may use wgmma, and only an sm_90 runs it."""
    return "90a" if capability_of(arch) == 90 else arch.removeprefix("sm_")


def nvcc_options(arch: str) -> list[str]:
    """There is no fast math, so that the functions and their special values are exact."""
    exact, plain = _own_code(arch), capability_of(arch)
    return [
        *("-std=c++17", "-O3", "-w"),
        f"-gencode=arch=compute_{exact},code=sm_{exact}",
        f"-gencode=arch=compute_{plain},code=compute_{plain}",
    ]


def build_image(source: str, arch: str) -> Image:
    require_arch(arch)
    with tempfile.TemporaryDirectory() as name:
        code, fatbin = Path(name, "model.cu"), Path(name, "model.fatbin")
        code.write_text(source)
        keep = ["--keep", "--keep-dir", name, "--threads=2"]
        run_tool([require_nvcc(), *nvcc_options(arch), *keep, "-fatbin", code, "-o", fatbin])
        ptx_path = Path(name, f"model.compute_{_own_code(arch)}.ptx")
        ptx = ptx_path if ptx_path.exists() else Path(name, "model.ptx")
        return Image(fatbin.read_bytes(), ptx.read_text())
