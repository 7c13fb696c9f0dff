"""One candidate for a CUDA kernel, as a library of its own."""

from collections.abc import Sequence

import numpy as np
import tvm
from tvm import relax, tirx

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.vm import build_library
from bitsweep.compiler.ir.graph import parameter_types
from bitsweep.runtimes.cuda.session import Session
from bitsweep.runtimes.device import Device

_REPEATS = 10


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
        library = build_library(builder.get(), own)
        assert library.program
        machine = relax.VirtualMachine(device.install(library.executable), device.handle)
        self._session = Session(machine, library.program, device)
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
