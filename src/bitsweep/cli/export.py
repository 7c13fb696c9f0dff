"""bitsweep export: a run as a C library that needs neither TVM nor Python."""

import shlex
import tempfile
from argparse import Namespace
from pathlib import Path

from bitsweep.data.inputs import Inputs
from bitsweep.results.library import LibraryInfo, read_info
from bitsweep.results.summary import Line, Summary
from bitsweep.ship import cpu
from bitsweep.ship.description import write_description
from bitsweep.ship.interface import require_name
from bitsweep.support.errors import BitsweepError
from bitsweep.sweep.workflow import paths

_LIBRARY = Path(paths.COMPILE.output)
_DEPTH = len(_LIBRARY.parts) - 1
_OWN_FILE = "check.bin"


def main(options: Namespace) -> int:
    require_name(name := options.name)
    run = options.run.parent if options.run.name == _LIBRARY.name else options.run
    library, folder = run / _LIBRARY.name, options.output
    if (info := read_info(library)).target.cuda:
        from bitsweep.ship import cuda

        cuda.program_in(library, info)
    else:
        cpu.program_beside(library, info)
    _require_free(folder, name)
    source, checked = _files_behind(run.resolve())
    inputs, _ = next(Inputs.read(checked).batches(info.batch))
    (nearest := folder.absolute().parent).mkdir(parents=True, exist_ok=True)
    # An export that fails leaves an earlier one whole.
    with tempfile.TemporaryDirectory(dir=folder if folder.exists() else nearest) as temporary:
        partial = Path(temporary)
        if info.cuda:
            cuda.export_cuda(library, source, inputs, partial, name)
        else:
            cpu.export_cpu(library, info, source, inputs, partial, name)
        write_description(info, _measured(run.resolve(), info), partial, name)
        for file in list(filter(Path.is_file, partial.rglob("*"))):
            (path := folder / file.relative_to(partial)).parent.mkdir(parents=True, exist_ok=True)
            file.replace(path)
    print(f"Wrote {folder}. Check and time it with: make -C {shlex.quote(str(folder))} check")
    return 0


def _require_free(folder: Path, name: str) -> None:
    if folder.is_file():
        raise BitsweepError(f"{folder} is a file. Give --output a new or empty folder.")
    is_earlier = all((folder / each).exists() for each in (_OWN_FILE, f"{name}.h"))
    if folder.exists() and any(folder.iterdir()) and not is_earlier:
        raise BitsweepError(f"{folder} holds other files. Give --output a new or empty folder.")


def _measured(run: Path, info: LibraryInfo) -> Line | None:
    """Its row in the latest summary, if that is still of this very code."""
    path = run.parents[_DEPTH - 2] / Path(paths.SUMMARY_JSON).name
    summary = Summary.read(path) if path.exists() else Summary(settings={}, rows=[])
    own = Path(*run.parts[1 - _DEPTH :], _LIBRARY.name)
    return next(
        (
            line
            for line in (*summary.rows, *summary.earlier)
            if line.code_digest == info.code_digest
            if line.details and Path(line.details.library) == paths.RESULTS / own
        ),
        None,
    )


def _files_behind(run: Path) -> tuple[Path, Path]:
    """The ONNX file that it was compiled from, and the inputs that it was checked on."""
    moved = BitsweepError(
        f"{run} is not in the results folder of its sweep, whose model and inputs the exported "
        "check needs. Name it there, or run the sweep again."
    )
    if len(run.parts) <= _DEPTH:
        raise moved
    names = dict(zip(("model", "target", "precision"), run.parts[2 - _DEPTH :], strict=False))

    def found(*steps: paths.Step) -> Path:
        options = (each.output.format(**names).partition("/")[2] for each in steps)
        files = (run.parents[_DEPTH - 2] / each for each in options)
        if not (file := next(filter(Path.exists, files), None)):
            raise moved
        return file

    files = found(paths.QUANTIZE_MIXED, paths.QUANTIZE, paths.EXPORT), found(paths.CHECK)
    if not (run / Path(paths.VERIFY.output).name).exists():
        raise BitsweepError(f"{run} has not passed its check. See verify.log there.")
    return files
