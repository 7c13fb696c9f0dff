"""bitsweep export: a CUDA run as source that needs only nvcc."""

import shlex
from argparse import Namespace
from pathlib import Path

from bitsweep.data.inputs import Inputs
from bitsweep.results.library import read_info
from bitsweep.ship.cuda import export_cuda, program_in, require_name
from bitsweep.support.errors import BitsweepError
from bitsweep.sweep.workflow import paths

_LIBRARY = Path(paths.COMPILE.output)
_OWN_FILE = "kernels.cu"


def main(options: Namespace) -> int:
    require_name(options.name)
    run = options.run.parent if options.run.name == _LIBRARY.name else options.run
    library, folder = run / _LIBRARY.name, options.output
    program_in(library, info := read_info(library))
    if folder.exists() and any(folder.iterdir()) and not (folder / _OWN_FILE).exists():
        raise BitsweepError(f"{folder} holds other files. Give --output a new or empty folder.")
    source, checked = _files_behind(run.resolve())
    inputs, _ = next(Inputs.read(checked).batches(info.batch))
    export_cuda(library, source, inputs, folder, options.name)
    print(f"Wrote {folder}. Build and check it with: make -C {shlex.quote(str(folder))} check")
    return 0


def _files_behind(run: Path) -> tuple[Path, Path]:
    """The ONNX file that it was compiled from, and the inputs that it was checked on."""
    depth = len(_LIBRARY.parts) - 1
    moved = BitsweepError(
        f"{run} is not in the results folder of its sweep, whose model and inputs the exported "
        "check needs. Name it there, or run the sweep again."
    )
    if len(run.parts) <= depth:
        raise moved
    names = dict(zip(("model", "target", "precision"), run.parts[2 - depth :], strict=False))

    def found(*steps: paths.Step) -> Path:
        options = (each.output.format(**names).partition("/")[2] for each in steps)
        files = (run.parents[depth - 2] / each for each in options)
        if not (file := next(filter(Path.exists, files), None)):
            raise moved
        return file

    files = found(paths.QUANTIZE_MIXED, paths.QUANTIZE, paths.EXPORT), found(paths.CHECK)
    if not (run / Path(paths.VERIFY.output).name).exists():
        raise BitsweepError(f"{run} has not passed its check. See verify.log there.")
    return files
