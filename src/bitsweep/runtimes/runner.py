"""The interface, and the one place that knows every runtime by name."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from bitsweep.runtimes.place import Place

_Result = TypeVar("_Result")


def without_compiler() -> None:
    """For a process that only runs libraries: TVM then loads in half the time."""
    os.environ["TVM_USE_RUNTIME_LIB"] = "1"


class Runner(Protocol):
    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class Artifact:
    """A file, the runtime that runs it, and the batch size that it is run at."""

    runtime: str
    path: Path
    batch: int

    def runner_class(self) -> Callable[[Path, int, int], Runner]:
        """Imports the runtime, which takes time and memory of its own."""
        if self.runtime == "tvm":
            import bitsweep.runtimes.lean_tvm  # noqa: F401
            from bitsweep.runtimes.tvm_library import TvmLibrary

            return TvmLibrary
        if self.runtime == "onnxruntime":
            from bitsweep.runtimes.onnx_runtime import OnnxRuntime

            return OnnxRuntime
        if self.runtime in ("openvino", "openvino-bf16"):
            from bitsweep.runtimes.open_vino import OpenVino, OpenVinoBfloat

            return OpenVino if self.runtime == "openvino" else OpenVinoBfloat
        if self.runtime in ("torch", "inductor"):
            from bitsweep.runtimes.pytorch import Eager, Inductor

            return Eager if self.runtime == "torch" else Inductor
        raise ValueError(f"unknown runtime {self.runtime!r}")

    def not_run_on(self, place: Place) -> dict[str, str] | None:
        """The status and reason of a result for which nothing can run."""
        reason = place.why_not_runnable()
        if self.runtime != "tvm" and not place.is_this_cpu:
            reason = "baselines run only on the CPU that runs the sweep's jobs"
        return {"status": "compiled", "reason": reason} if reason else None

    def use(self, place: Place, threads: int, work: Callable[[Runner], _Result]) -> _Result:
        """`threads` are for this CPU. The work may be repeated, if a connection breaks."""
        if place.qemu:
            from bitsweep.runtimes.qemu import Emulated

            return work(Emulated(self.path, threads, place))
        if place.is_this_cpu:
            return work(self.open(threads))
        import bitsweep.runtimes.lean_tvm  # noqa: F401
        from bitsweep.runtimes.device import on_device
        from bitsweep.runtimes.tvm_library import TvmLibrary

        return on_device(
            place, lambda device: work(TvmLibrary(self.path, place.threads, self.batch, device))
        )

    def open(self, threads: int) -> Runner:
        return self.runner_class()(self.path, threads, self.batch)
