"""A CUDA library as source for nvcc, with a program that checks and times it."""

import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bitsweep.compiler.emit.cuda.tables import IMAGE, SESSION, WEIGHTS, tables
from bitsweep.graph.external import load_model
from bitsweep.measure.checking.outputs import WholeOutputs
from bitsweep.results.cuda import CudaProgram, Placed
from bitsweep.results.library import read_info
from bitsweep.results.model import TensorInfo
from bitsweep.ship.interface import Buffer, limits_of, require_name, write_sources
from bitsweep.support.errors import BitsweepError
from bitsweep.targets.hardware import physical_cores
from bitsweep.targets.nvcc import nvcc_options

_TEMPLATES = {"interface.cc": "cuda_interface.cc.j2", "Makefile": "cuda_Makefile.j2"}


def _buffers(tensors: Sequence[TensorInfo], places: Sequence[Placed]) -> list[Buffer]:
    pairs = zip(tensors, places, strict=True)
    return [Buffer(tensor.name, each.dtype, each.shape, each.shape) for tensor, each in pairs]


def weights_in(library: Path, program: CudaProgram) -> bytes:
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
        if (start := whole.find(program.weights_digest.encode())) < 0:
            raise BitsweepError(f"{library} is damaged. Compile it again.")
        return whole[start : start + program.weights_bytes]


def export_cuda(
    library: Path, source: Path, inputs: list[np.ndarray], folder: Path, name: str
) -> list[float]:
    """`source` is the ONNX file that the library was compiled from. Gives each output's limit."""
    require_name(name)
    info = read_info(library)
    program = info.cuda
    assert program
    main = program.entries["main"]
    whole = WholeOutputs(load_model(source), [inputs], physical_cores())
    facts = {
        "name": name,
        "gpu": program.arch,
        "decoder": info.decoder,
        "image": IMAGE,
        "weights": WEIGHTS,
        "options": nvcc_options(program.arch),
        "inputs": _buffers(info.model.inputs, main.inputs),
        "outputs": _buffers(info.model.outputs, main.results),
        "open_sizes": [],
        "reference": "ONNX Runtime",
        "limits": (limits := limits_of(whole, info)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_sources(folder, _TEMPLATES, facts, (inputs, whole.expected[0]))
    (folder / "kernels.cu").write_text(program.source)
    (folder / SESSION.name).write_text(SESSION.read_text())
    (folder / "program.h").write_text(tables(program, info.decoder))
    (folder / WEIGHTS).write_bytes(weights_in(library, program))
    return limits
