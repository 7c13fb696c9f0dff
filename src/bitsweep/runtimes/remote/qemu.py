"""A library for 64-bit Arm, run under QEMU by the runtime from TVM's own Arm wheels."""

import hashlib
import os
import subprocess
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from bitsweep.results.decoder import Decoder
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.generation import Extend
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import atomically, cache_folder, installed_version
from bitsweep.support.watchdog import die_with_parent, time_limit
from bitsweep.targets.toolchain import EMULATOR, run_tool

_SOURCE = Path(__file__).with_name("qemu_runner.cc")
_WHEELS = ("apache-tvm", "apache-tvm-ffi")
_NEEDED = ("tvm/lib/libtvm_runtime.so", "tvm_ffi/lib/libtvm_ffi.so", "tvm_ffi/include/")


def runner_program(linker: str) -> Path:
    """Built once, in the user's cache."""
    wheels = [f"{name}=={installed_version(name)}" for name in _WHEELS]
    key = hashlib.sha256(_SOURCE.read_bytes() + repr((wheels, linker)).encode()).hexdigest()[:16]
    folder = cache_folder() / "aarch64" / key
    with FileLock(folder / "lock"):
        if not (folder / "runner").exists():
            _fetch_runtime(wheels, folder)
            libraries = [folder / name for name in _NEEDED[:2]]
            options = ["-std=c++17", f"-I{folder / _NEEDED[2]}", "-Wl,--no-as-needed"]
            options += [f"-Wl,-rpath,$ORIGIN/{Path(name).parent}" for name in _NEEDED[:2]]
            with atomically(folder / "runner") as partial:
                run_tool([linker, *options, _SOURCE, *libraries, "-o", partial])
    return folder / "runner"


def _fetch_runtime(wheels: list[str], folder: Path) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        try:
            run_tool([*command, "--platform=manylinux_2_28_aarch64", "--dest", downloads, *wheels])
        except BitsweepError as error:
            raise BitsweepError(f"pip could not download TVM's runtime for Arm. {error}") from error
        for path in Path(downloads).iterdir():
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith(_NEEDED)])


class Emulated:
    def __init__(self, path: Path, threads: int, probed: ProbedTarget) -> None:
        loader = run_tool([probed.linker, "-print-file-name=ld-linux-aarch64.so.1"]).strip()
        root = Path(os.path.normpath(loader)).parents[1]
        emulator: list[Any] = [EMULATOR, "-cpu", probed.qemu, "-L", root]
        self._process: Any = subprocess.Popen(
            [*emulator, runner_program(probed.linker), path.resolve()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"},
            preexec_fn=die_with_parent,
        )
        weakref.finalize(self, self._process.kill)

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self.watch("main", inputs, None)

    def extender(self, _decoder: Decoder) -> Extend:
        return lambda name, *arrays: self.watch(name, list(arrays), None, ["cache"])[0]

    def watch(
        self,
        function: str,
        inputs: list[np.ndarray],
        see: Callable[[str, np.ndarray], None] | None,
        states: Sequence[str] = (),
    ) -> list[np.ndarray]:
        """`see` is given each kernel's name with each of its results. `states` stay there."""
        words = function, int(bool(see)), len(inputs), len(states), *states
        message = [f"{' '.join(map(str, words))}\n".encode()]
        for array in inputs:
            header = " ".join(map(str, (array.dtype.name, array.ndim, *array.shape)))
            message += [f"{header}\n".encode(), array.tobytes()]
        try:
            with time_limit():
                self._process.stdin.write(b"".join(message))
                self._process.stdin.flush()
                while see and (kernel := self._process.stdout.readline().decode().strip()):
                    see(kernel, self._read())
                return [self._read() for _ in range(int(self._process.stdout.readline()))]
        except (OSError, ValueError) as error:
            raise BitsweepError(
                f"The library ended with status {self._process.wait()} under {EMULATOR}. Check "
                "that the target's `qemu` names a CPU with all of its features."
            ) from error

    def _read(self) -> np.ndarray:
        dtype, _, *sizes = self._process.stdout.readline().decode().split()
        shape = list(map(int, sizes))
        data = self._process.stdout.read(prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(data, dtype).reshape(shape)
