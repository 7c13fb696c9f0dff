"""The programs that other targets need, and what to install when one is missing."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bitsweep.support.errors import BitsweepError
from bitsweep.targets.hardware import architecture_of
from bitsweep.targets.settings import Target

EMULATOR = "qemu-aarch64"
NO_EMULATOR = f"{EMULATOR} is missing (on Debian: apt install qemu-user)"
_PREFIXES = {"aarch64": "aarch64-linux-gnu", "arm": "arm-linux-gnueabihf"}


def linker_of(target: Target) -> str:
    architecture = architecture_of(target.triple)
    if target.linker or architecture == architecture_of():
        return target.linker or "g++"
    return _PREFIXES.get(architecture, f"{architecture}-linux-gnu") + "-g++"


def require_linker(linker: str) -> None:
    if not shutil.which(linker):
        package = "-".join(filter(None, ["g++", linker.removesuffix("g++").strip("-")]))
        raise BitsweepError(
            f"{linker} is missing. Install it (on Debian: apt install {package.replace('_', '-')})."
        )


def find_nvcc() -> str | None:
    folders = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME")]
    candidates = [f"{folder}/bin/nvcc" for folder in folders if folder]
    return next(
        filter(None, map(shutil.which, [*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"])), None
    )


def require_nvcc() -> str:
    if not (nvcc := find_nvcc()):
        raise BitsweepError(
            "nvcc is missing. Install NVIDIA's CUDA toolkit, or set CUDA_PATH to it."
        )
    return nvcc


def installed_tools(target: Target) -> list[bool]:
    """Installing one that was missing must probe the target again."""
    wanted = [shutil.which(linker_of(target))]
    wanted += [shutil.which(EMULATOR)] if target.qemu else []
    wanted += [find_nvcc(), shutil.which("nvidia-smi")] if target.cuda else []
    return list(map(bool, wanted))


def run_tool(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise BitsweepError(f"{Path(command[0]).name} failed: {cause}")
    return done.stdout


def run_binutil(linker: str, tool: str, *arguments: str | Path) -> str:
    """Runs the objcopy, nm or ar that goes with a C++ compiler."""
    return run_tool([_binutil_of(linker, tool), *arguments])


@cache
def _binutil_of(linker: str, tool: str) -> str:
    return run_tool([linker, f"-print-prog-name={tool}"]).strip()
