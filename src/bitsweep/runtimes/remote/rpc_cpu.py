"""Reads /proc/cpuinfo on a device behind RPC, whose server cannot send a file of unknown size."""

import numpy as np
from tvm import tirx
from tvm.ir import StringImm
from tvm.script.ir_builder import IRBuilder
from tvm.target import Target
from tvm.tirx.script import builder as T

from bitsweep.results.target import require_same_cpu
from bitsweep.runtimes.device import Device
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line
from bitsweep.targets.hardware import Hardware, architecture_of, describe_cpu, fields_of

_BYTES = 8192


def remote_fields(device: Device) -> dict[str, str]:
    """The function is built for the bare architecture, so that it runs on any such CPU."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        text = T.arg("text", T.Buffer((_BYTES,), "uint8"))
        file = T.Bind(tirx.call_extern("int32", "open", StringImm("/proc/cpuinfo"), 0))
        T.evaluate(tirx.call_extern("int32", "read", file, tirx.address_of(text[0]), _BYTES))
        T.evaluate(tirx.call_extern("int32", "close", file))
    bare = {key: value for key, value in device.probed.llvm.items() if key not in ("mcpu", "mattr")}
    built = tirx.build(builder.get().with_attr("global_symbol", "cpuinfo"), Target(bare))
    try:
        module = device.install(built)
    except RuntimeError as error:
        if "dynamic shared library" not in str(error):
            raise
        raise BitsweepError(
            f"The device cannot load code for {architecture_of(bare.get('mtriple'))} "
            f"({last_line(error)}). Give the target the device's `triple`."
        ) from error
    tensor = device.tensor(np.zeros(_BYTES, np.uint8))
    module["cpuinfo"](tensor)
    return fields_of(tensor.numpy().tobytes().rstrip(b"\0").decode(errors="replace"))


def describe_remote(device: Device, fields: dict[str, str]) -> Hardware:
    architecture = architecture_of(device.probed.llvm.get("mtriple"))
    return describe_cpu(fields, architecture, device.most_threads())


def require_probed_device(device: Device) -> None:
    """A tracker's key, or an address, may lead to another kind of board than it did."""
    if device.probed.rpc and device.probed.device:
        require_same_cpu(device.probed.device, describe_remote(device, remote_fields(device)))
