"""A CUDA library as source for nvcc, with a program that checks and times it."""

import mmap
import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import jinja2
import numpy as np
import onnx

from bitsweep.compiler.emit.cuda.tables import IMAGE, SESSION, WEIGHTS, tables
from bitsweep.measure.checking.outputs import WholeOutputs
from bitsweep.results.cuda import CudaProgram, Placed
from bitsweep.results.library import LibraryInfo, read_info
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import atomically
from bitsweep.targets.hardware import physical_cores
from bitsweep.targets.nvcc import nvcc_options

_TEMPLATES = "interface.cc.j2", "example.c.j2", "check.c.j2", "Makefile.j2"
_TAKEN_NAMES = "program", "session"
_C_TYPES = {"float16": "_Float16", "float32": "float", "float64": "double", "bool": "uint8_t"}
_GENERATED_ROWS = 4


@dataclass(frozen=True)
class _Buffer:
    """`title` is safe inside a C comment."""

    title: str
    dtype: str
    shape: list[int]
    count: int
    nbytes: int
    c_type: str


def _buffers(names: Sequence[str], places: Sequence[Placed]) -> list[_Buffer]:
    return [
        _Buffer(
            re.sub(r"[^\w.:/ -]", "_", name, flags=re.ASCII),
            each.dtype,
            list(each.shape),
            prod(each.shape),
            each.nbytes,
            _C_TYPES.get(each.dtype, f"{each.dtype}_t"),
        )
        for name, each in zip(names, places, strict=True)
    ]


def require_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in _TAKEN_NAMES:
        raise BitsweepError(
            f"--name {name!r} must be a letter and then letters, digits or underscores, and "
            f"neither {' nor '.join(_TAKEN_NAMES)}."
        )


def program_in(library: Path, info: LibraryInfo) -> CudaProgram:
    if info.cuda:
        return info.cuda
    if info.target.cuda:
        raise BitsweepError(f"{library} is an earlier release's. Run its sweep again.")
    raise BitsweepError(
        f"{library} is for a CPU, and only CUDA runs can be exported. Ship it with TVM's runtime."
    )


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
    program = program_in(library, info := read_info(library))
    whole = WholeOutputs(onnx.load(source), [inputs], physical_cores())
    (expected,), main = whole.expected, program.entries["main"]
    limits = [whole.limit(index) for index in range(len(expected))]
    if info.decoder:
        limits.append(whole.limit(0, lambda logits: logits[0, -_GENERATED_ROWS:]))
    facts = {
        "name": name,
        "NAME": name.upper(),
        "arch": program.arch,
        "decoder": info.decoder,
        "image": IMAGE,
        "weights": WEIGHTS,
        "options": nvcc_options(program.arch),
        "inputs": _buffers([each.name for each in info.model.inputs], main.inputs),
        "outputs": _buffers([each.name for each in info.model.outputs], main.results),
        "limits": limits,
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    texts = {
        f"{name}.h": templates.get_template("model.h.j2").render(facts),
        **{Path(each).stem: templates.get_template(each).render(facts) for each in _TEMPLATES},
        "kernels.cu": program.source,
        SESSION.name: SESSION.read_text(),
        "program.h": tables(program, info.decoder),
    }
    files = {file: text.encode() for file, text in texts.items()}
    files[WEIGHTS] = weights_in(library, program)
    files["check.bin"] = b"".join(each.tobytes() for each in (*inputs, *expected))
    for file, content in files.items():
        with atomically(folder / file) as partial:
            partial.write_bytes(content)
    return limits
