"""Compiles the C and C++ that a library links beside TVM's own code."""

from collections.abc import Sequence
from pathlib import Path

import tvm_ffi
from tvm_ffi import libinfo

from bitsweep.compiler.emit.cache import cached
from bitsweep.targets.toolchain import run_tool

_LANGUAGES = {".cc": ["-std=c++17"], ".c": ["-x", "c", "-std=gnu11", "-O2"]}


def compile_object(compiler: str, source: Path, folder: Path) -> Path:
    """`folder` holds the headers and the files that the source embeds, and gets the result."""
    includes = [f"-I{path}" for path in (folder, *libinfo.include_paths())]
    result = folder / f"{source.stem}.o"
    options = [*_LANGUAGES[source.suffix], "-fPIC", *includes, f"-Wa,-I{folder}"]
    run_tool([compiler, *options, "-c", source, "-o", result])
    return result


def compile_cached_object(
    compiler: str, source: Path, headers: Sequence[Path], folder: Path, cache_folder: Path | None
) -> Path:
    """For a source that includes only TVM's and the system's headers beside these."""
    result = folder / f"{source.stem}.o"
    texts = [file.read_text() for file in (Path(__file__), source, *headers)]
    sources = [compiler, run_tool([compiler, "--version"]), tvm_ffi.__version__, *texts]
    result.write_bytes(
        cached(cache_folder, sources, lambda: compile_object(compiler, source, folder).read_bytes())
    )
    return result
