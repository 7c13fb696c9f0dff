"""What each kernel of a library writes, seen through the virtual machine's instrument."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitsweep.runtimes.remote.qemu import Emulated
from bitsweep.support.watchdog import time_limit

_PROCEED = 0


def watch_kernels(
    library: Any, function: str, inputs: list[np.ndarray], see: Callable[[str, np.ndarray], None]
) -> list[np.ndarray]:
    """Runs a function of an open library, and gives `see` each kernel's name with each result."""
    if isinstance(library, Emulated):
        return library.watch(function, inputs, see)
    import tvm

    unwritten: set[int] = set()

    def watch(_function: Any, name: str, is_before: bool, result: Any, *arguments: Any) -> int:
        if is_before:
            return _PROCEED
        if name == "vm.builtin.alloc_tensor":
            unwritten.add(result.data_ptr())
        elif not name.startswith("vm.builtin."):
            # A kernel's results are the arguments that were allocated for it.
            for each in arguments:
                if isinstance(each, tvm.runtime.Tensor) and each.data_ptr() in unwritten:
                    unwritten.remove(each.data_ptr())
                    see(name, each.numpy())
        return _PROCEED

    library.machine.set_instrument(watch)
    with time_limit():
        result = library.machine[function](*map(library.device.tensor, inputs))
    library.machine.set_instrument(lambda *_: _PROCEED)
    return [each.numpy() for each in ([result] if hasattr(result, "numpy") else result)]
