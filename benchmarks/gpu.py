"""Checks the CUDA libraries on this machine's GPU, and times them beside torch with cuDNN.

python benchmarks/gpu.py models=[resnet50] batches=[32]
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bitsweep.cli import main as bitsweep
from bitsweep.data.inputs import Inputs
from bitsweep.models.settings import Model
from bitsweep.models.sources.create import create
from bitsweep.results.measurements import Verification
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.device import Device
from bitsweep.runtimes.tvm_library import TvmLibrary
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.workflow import paths

DEFAULTS = [
    "targets=[cuda]",
    "precisions=[fp32,fp16,int8]",
    "passes=[O3]",
    "baselines=[]",
    "dataset.limit=64",
]
ROUNDS, CALLS = 15, 10


def torch_call(model: Model, arrays: list[np.ndarray], dtype: torch.dtype) -> Callable[[], None]:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
        return tensor.to(
            "cuda", dtype if tensor.is_floating_point() else tensor.dtype, memory_format=layout
        )

    module = create(model).module
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = moved(tensor.data)
    return partial(module, *(moved(torch.from_numpy(array)) for array in arrays))


def milliseconds(call: Callable[[], object], synchronize: Callable[[], None]) -> float:
    call()
    synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    synchronize()
    return 1000 * (time.perf_counter() - started) / CALLS


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU is attached. `bitsweep run targets=[cuda]` still builds the kernels.")
    overrides = [*DEFAULTS, *sys.argv[1:]]
    if status := bitsweep(["run", *overrides]):
        return status
    # TF32 would give torch's fp32 fewer digits than ours.
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    sweep = resolve_sweep(overrides)
    print(
        "| model | precision | batch | error | limit | bitsweep ms | torch ms | torch's type | "
        "ratio |"
    )
    for row in (row for row in sweep.rows() if not row.unsupported):
        checked = Verification.read(Path(row.path(paths.VERIFY.output))).model_dump()
        if checked["status"] != "ok":
            sys.exit(f"TVM did not run the library: {checked['reason']}")
        arrays, _ = next(Inputs.read(Path(row.path(paths.CHECK.output))).batches(row.batch))
        device = Device(ProbedTarget.read(Path(row.path(paths.PROBE.output))))
        library = TvmLibrary(Path(row.artifact_file()), 1, row.batch, device)
        own = partial(library.machine["main"], *map(device.tensor, arrays))
        dtype = torch.float32 if row.precision == "fp32" else torch.float16
        theirs = torch_call(
            Model(**sweep.model(row.model).export_settings()["model"]), arrays, dtype
        )
        pairs = np.array(
            [
                (
                    milliseconds(own, device.handle.sync),
                    milliseconds(theirs, torch.cuda.synchronize),
                )
                for _ in range(ROUNDS)
            ]
        )
        cells = [
            row.model,
            row.precision,
            row.batch,
            f"{checked['error']:.1e}",
            f"{checked['limit']:.1e}",
        ]
        cells += [
            *(f"{each:.2f}" for each in np.median(pairs, axis=0)),
            dtype,
            f"{np.median(pairs[:, 1] / pairs[:, 0]):.2f}",
        ]
        print(f"| {' | '.join(map(str, cells))} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
