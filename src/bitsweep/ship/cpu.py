"""A CPU library as a shared and a static one that need only the C library and threads."""

import mmap
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bitsweep.compiler.emit.native.tables import HEADERS
from bitsweep.graph.external import load_model
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.checking.outputs import WholeOutputs
from bitsweep.results.library import LibraryInfo
from bitsweep.results.model import TensorInfo
from bitsweep.results.program import KERNELS_FILE, PROGRAM_FILE, Function, Program
from bitsweep.results.target import ProbedTarget
from bitsweep.ship.cpu_features import FEATURES
from bitsweep.ship.interface import Buffer, limits_of, write_sources
from bitsweep.support.errors import BitsweepError
from bitsweep.targets.hardware import architecture_of, physical_cores
from bitsweep.targets.toolchain import require_linker, run_tool

_WEIGHTS = "embedded-weights.c"
"""No export's name can give this file's."""
_TEMPLATES = {
    "runtime/{name}.c": "cpu_interface.c.j2",
    f"runtime/{_WEIGHTS}": "weights.c.j2",
    "Makefile": "cpu_Makefile.j2",
    "{name}Config.cmake": "cpu_Config.cmake.j2",
}
_PROVIDED = (
    *("__TVMBackendParallelLaunch", "__TVMBackendAllocWorkspace", "__TVMBackendFreeWorkspace"),
    *("TVMFFIErrorSetRaisedFromCStr", "TVMFFIErrorSetRaisedFromCStrParts"),
)
"""What the kernels call of TVM's runtime. The interface has its own."""


def program_beside(library: Path, info: LibraryInfo) -> Program:
    path = library.with_name(PROGRAM_FILE)
    if info.calls is None:
        raise BitsweepError(
            f"{library} needs TVM's virtual machine: its pass list says so, or a size in it "
            "depends on the data, as after NonMaxSuppression. Sweep it with passes=[O3], and cut "
            "such operators from the model. compile.log names the cause."
        )
    if not (path.exists() and library.with_name(KERNELS_FILE).exists()) or (
        (program := Program.read(path)).code_digest != info.code_digest
    ):
        raise BitsweepError(
            f"{library} lacks its {PROGRAM_FILE} or {KERNELS_FILE}. Compile it again."
        )
    if program.runtime != {header.name: header.read_text() for header in HEADERS}:
        raise BitsweepError(
            f"{library} was compiled for another version's runtime, and may not check its "
            "indices. To export it, run the sweep again."
        )
    require_linker(program.linker)
    return program


def export_cpu(
    library: Path,
    info: LibraryInfo,
    source: Path,
    inputs: list[np.ndarray],
    folder: Path,
    name: str,
) -> None:
    """`source` is the ONNX file that the library was compiled from."""
    program, architecture = (
        program_beside(library, info),
        architecture_of(info.target.llvm.get("mtriple")),
    )
    main, probed = program.functions["main"], ProbedTarget(**dict(info.target))
    whole = WholeOutputs(load_model(source), [inputs], threads := physical_cores())
    if probed.why_not_native():
        reference, expected = "ONNX Runtime", whole.expected[0]
    else:
        reference, expected = (
            "model.so",
            Artifact("tvm", library, info.batch).open(threads).run(inputs),
        )
    facts = {
        "name": name,
        "gpu": None,
        "architecture": architecture,
        "cpu": info.target.llvm.get("mcpu", architecture),
        "features": {flag: FEATURES[architecture][flag] for flag in info.target.cpu_flags},
        "threads": info.target.threads,
        "cross_compiler": re.sub(r"\+\+$", "", re.sub(r"g\+\+$", "gcc", program.linker)),
        "decoder": info.decoder,
        "program": program,
        "inputs": _buffers(info.model.inputs, main, range(main.parameters)),
        "outputs": _buffers(info.model.outputs, main, main.results),
        "open_sizes": main.open_sizes,
        "checked_sizes": _open_sizes_of(main, inputs),
        "reference": reference,
        "limits": limits_of(whole, info),
    }
    write_sources(folder, _TEMPLATES, facts, (inputs, expected))
    for file, text in {**program.runtime, "program.h": program.tables}.items():
        (folder / "runtime" / file).write_text(text)
    _link(library, program, folder, name)


def _buffers(tensors: Sequence[TensorInfo], main: Function, places: Sequence[int]) -> list[Buffer]:
    def named(size: str) -> str:
        return re.sub(r"open\[(\d+)\]", r"size \1", size)

    return [
        Buffer(tensor.name, own.dtype, own.usual, list(map(named, own.sizes)))
        for tensor, own in zip(tensors, (main.buffers[each] for each in places), strict=True)
    ]


def _open_sizes_of(main: Function, inputs: Sequence[np.ndarray]) -> list[int]:
    sizes = {
        text: size
        for own, array in zip(main.buffers, inputs, strict=False)
        for text, size in zip(own.sizes, array.shape, strict=True)
    }
    return [sizes[f"open[{index}]"] for index in range(len(main.open_sizes))]


def _link(library: Path, program: Program, folder: Path, name: str) -> None:
    """Every symbol gets the export's name, so that several exports link into one program."""

    def binutil(tool: str, *arguments: str | Path) -> str:
        return run_tool(
            [run_tool([program.linker, f"-print-prog-name={tool}"]).strip(), *arguments]
        )

    kernels, runtime = library.with_name(KERNELS_FILE), folder / "runtime"
    defined, wanted = (
        re.findall(r"(?m)^\S+", binutil("nm", "--extern-only", "--portability", which, kernels))
        for which in ("--defined-only", "--undefined-only")
    )
    if needed := [x for x in (*defined, *wanted) if "TVM" in x and x not in _PROVIDED]:
        raise BitsweepError(
            f"A kernel of {library} calls {needed[0]}, which only TVM's runtime has."
        )
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        scratch = Path(temporary)
        objects = [scratch / f"{name}_{part}.o" for part in ("runtime", "kernels", "weights")]
        renamed = (f"{each} {name}_{each}\n" for each in {*defined, *_PROVIDED})
        (scratch / "names").write_text("".join(renamed))
        # The kernels' pointers to the runtime are weak, so the interface's take their place.
        binutil("objcopy", "--strip-debug", f"--redefine-syms={scratch}/names", kernels, objects[1])
        _copy_weights(library, program, scratch / "weights.bin")
        sources = runtime / f"{name}.c", Path(shutil.move(runtime / _WEIGHTS, scratch))
        for source, result in zip(sources, objects[::2], strict=True):
            options = ["-x", "c", "-std=gnu11", "-O2", "-fPIC", "-Xassembler", f"-I{scratch}"]
            run_tool([program.linker, *options, "-c", source, "-o", result])
        binutil("ar", "rcs", folder / f"lib{name}.a", *objects)
        shown = re.findall(rf"\b({name}_\w+)\(", (folder / f"{name}.h").read_text())
        (scratch / "shown").write_text(
            f"{{ global: {'; '.join(dict.fromkeys(shown))}; local: *; }};"
        )
        options = ["-shared", "-Wl,--as-needed,-z,defs", f"-Wl,-soname,lib{name}.so"]
        options += ["-Xlinker", f"--version-script={scratch}/shown", "-lm", "-pthread"]
        run_tool([program.linker, *objects, *options, "-o", folder / f"lib{name}.so"])


def _copy_weights(library: Path, program: Program, path: Path) -> None:
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
        if (start := whole.find(mark := program.weights_mark.encode())) < 0:
            raise BitsweepError(f"{library} is damaged. Compile it again.")
        with memoryview(whole) as view:
            path.write_bytes(view[start + len(mark) :][: program.weights_bytes])
