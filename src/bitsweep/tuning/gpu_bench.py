"""One candidate for a CUDA kernel, as a library of its own."""

from collections.abc import Sequence

import numpy as np
import tvm
from tvm import relax, tirx

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.vm import build
from bitsweep.compiler.ir.graph import parameter_types
from bitsweep.runtimes.cuda.session import Session
from bitsweep.runtimes.device import Device

_REPEATS = 10


def open_session(installed: tvm.runtime.Module, context: Context, device: Device) -> Session:
    """Of a library that was built with this context."""
    if not context.program:
        raise TypeError("the library is not for CUDA")
    return Session(relax.VirtualMachine(installed, device.handle), context.program, device)


class GpuProgram:
    def __init__(
        self, function: tirx.PrimFunc, constants: list[np.ndarray], context: Context, device: Device
    ) -> None:
        *given, result = (relax.TensorType(*each) for each in parameter_types(function) or ())
        inputs = [relax.Var("input", each) for each in given[: len(given) - len(constants)]]
        builder = relax.BlockBuilder()
        with builder.function("main", inputs):
            with builder.dataflow():
                kernel = builder.add_func(function.without_attr("global_symbol"), "candidate")
                arguments = [*inputs, *(relax.const(each, each.dtype.name) for each in constants)]
                output = builder.emit_output(relax.call_tir(kernel, arguments, result))
            builder.emit_func_output(output)
        self.device, own = device, context.fresh()
        own.decoder = None
        self._session = open_session(device.install(build(builder.get(), own)), own, device)
        self._has_run = False

    def call(
        self, inputs: Sequence[tvm.runtime.Tensor], outputs: Sequence[tvm.runtime.Tensor]
    ) -> float:
        """The tensors travel only the first time, and stay on the GPU."""
        session, main = self._session, self._session.main
        if self._has_run:
            return session.seconds(_REPEATS)
        session.write(main.buffers, [x.numpy() for x in (*inputs, *outputs)])
        seconds, self._has_run = session.seconds(), True
        for place, output in zip(main.outputs, outputs, strict=True):
            output.copyfrom(session.read(place))
        return seconds
