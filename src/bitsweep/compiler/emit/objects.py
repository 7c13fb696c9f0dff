"""Compiles the C and C++ that a library links beside TVM's own code."""

from pathlib import Path

from tvm_ffi import libinfo

from bitsweep.targets.toolchain import run_tool

_LANGUAGES = {".cc": ["-std=c++17"], ".c": ["-x", "c", "-std=gnu11", "-O2"]}


def compile_object(compiler: str, source: Path, folder: Path) -> Path:
    """`folder` holds the headers and the files that the source embeds, and gets the result."""
    includes = [f"-I{each}" for each in (folder, *libinfo.include_paths())]
    result = folder / f"{source.stem}.o"
    options = [*_LANGUAGES[source.suffix], "-fPIC", *includes, f"-Wa,-I{folder}"]
    run_tool([compiler, *options, "-c", source, "-o", result])
    return result
