"""A compiled library on a device, run the way a user's own script would run it."""

from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.runtime.vm import VirtualMachine

from bitsweep.results.library import require_whole
from bitsweep.runtimes.device import Device
from bitsweep.support.watchdog import time_limit


class TvmLibrary:
    """The batch size was fixed when the library was compiled."""

    def __init__(self, path: Path, threads: int, batch: int, device: Device | None = None) -> None:
        require_whole(path)
        self.device = device or Device()
        self.device.use_threads(threads)
        self.module = self.device.load(path)
        with time_limit():
            self.machine = VirtualMachine(self.module, self.device.handle)
        self._main = self.machine["main"]
        self._tensors: list[tvm.runtime.Tensor] = []

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        if not self._tensors:
            self._tensors = [self.device.tensor(array) for array in inputs]
        with time_limit():
            for tensor, array in zip(self._tensors, inputs, strict=True):
                tensor.copyfrom(array)
            result = self._main(*self._tensors) if self.device.is_this_cpu else self._run_there()
            outputs = [result] if isinstance(result, tvm.runtime.Tensor) else result
            return [output.numpy() for output in outputs]

    def _run_there(self) -> Any:
        """RPC cannot return a tuple, so the outputs are fetched one by one."""
        self.machine.set_input("main", *self._tensors)
        self.machine.invoke_stateful("main")
        return self.machine.get_outputs("main")
