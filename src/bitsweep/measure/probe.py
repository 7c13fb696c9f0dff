"""The probe step: resolves a target to real hardware, with its features and its peaks."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import tvm

from bitsweep.files import write_result
from bitsweep.hardware import describe_hardware, flags_in, physical_cores
from bitsweep.measure.cpu_features import required_flags, resolve
from bitsweep.measure.peaks import measure_peaks
from bitsweep.runtimes.device import Device, on_device
from bitsweep.runtimes.place import Place
from bitsweep.runtimes.qemu import runner_program
from bitsweep.runtimes.remote_cpu import describe_remote, remote_fields
from bitsweep.settings import Target
from bitsweep.toolchain import EMULATOR, NO_EMULATOR, linker_of, require_linker, require_nvcc

_GPU_WHEN_ABSENT = "sm_90"


def probe(target: Target, target_path: Path) -> None:
    require_linker(linker := linker_of(target))
    if target.cuda:
        require_nvcc()
    bare = resolve("generic", target.triple)
    reached = Place(llvm=bare, linker=linker, rpc=target.rpc, cuda=target.cuda)
    result = on_device(reached, lambda device: _probe(target, device))
    write_result(target_path, target.model_dump(), result)


def _probe(target: Target, device: Device) -> dict[str, Any]:
    place = (_remote if target.rpc else _local)(target, device)
    if target.cuda:
        place = _with_gpu(place, device)
    peaks = None
    if not (place.absent or place.qemu or place.cuda):
        device.place = place
        peaks = measure_peaks(tvm.target.Target(place.llvm), place.threads, device)
    return {**place.model_dump(exclude={"hardware"}), "peaks": peaks}


def _described(target: Target, device: Device, llvm: dict[str, Any], cores: int) -> Place:
    changes = {
        "llvm": llvm,
        "cpu_flags": tuple(required_flags(llvm)),
        "threads": target.threads or cores,
    }
    return device.place.model_copy(update=changes)


def _local(target: Target, device: Device) -> Place:
    place = _described(
        target, device, resolve(target.cpu, target.triple, target.attributes), physical_cores()
    )
    if not (reason := place.why_not_native()):
        return place.model_copy(update={"device": describe_hardware()})
    if not target.qemu or not shutil.which(EMULATOR):
        return place.model_copy(
            update={"absent": f"{reason}, and {NO_EMULATOR}" if target.qemu else reason}
        )
    runner_program(place.linker)
    return place.model_copy(update=target.model_dump(include={"qemu", "emulated_inputs"}))


def _remote(target: Target, device: Device) -> Place:
    fields = remote_fields(device)
    llvm = resolve(target.cpu, target.triple, target.attributes, flags_in(fields))
    place = _described(target, device, llvm, device.most_threads())
    missing = ", ".join(sorted(set(place.cpu_flags) - flags_in(fields)))
    absent = f"the device at {target.rpc} lacks {missing}" if missing else None
    return place.model_copy(update={"device": describe_remote(device, fields), "absent": absent})


def _with_gpu(place: Place, device: Device) -> Place:
    if not device.has_gpu:
        arch = _GPU_WHEN_ABSENT if place.cuda == "native" else place.cuda
        return place.model_copy(update={"cuda": arch, "absent": "no CUDA GPU is attached"})
    own = "sm_" + device.handle.compute_version.replace(".", "")
    changes: dict[str, Any] = {
        "cuda": own,
        "device": {**(place.device or {}), "gpu": device.handle.device_name},
    }
    if place.cuda not in ("native", own):
        changes |= {"cuda": place.cuda, "absent": f"the GPU is {own}, not {place.cuda}"}
    return place.model_copy(update=changes)
