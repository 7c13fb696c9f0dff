"""Finds the GPU that a target asks for."""

from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.device import Device
from bitsweep.targets.nvcc import capability_of, require_arch
from bitsweep.targets.settings import Target

_GPU_WHEN_ABSENT = "sm_90"


def find_gpu(target: Target, probed: ProbedTarget, device: Device) -> None:
    """Completes `probed`. A local GPU that is missing will be emulated."""
    if not target.cuda:
        return
    gpu, arch = device.gpu(), target.cuda
    if arch == "native":
        arch = probed.cuda = gpu.arch if gpu else _GPU_WHEN_ABSENT
    require_arch(arch)
    if gpu and capability_of(gpu.arch) == capability_of(arch):
        probed.device = (probed.device or probed.hardware).model_copy(update={"gpu": gpu.name})
        return
    reason = f"the GPU is {gpu.arch}, not {arch}" if gpu else "no CUDA GPU is attached"
    if probed.rpc or probed.absent:
        probed.absent = probed.absent or reason
    else:
        probed.emulates_gpu, probed.emulated_inputs = reason, target.emulated_inputs
