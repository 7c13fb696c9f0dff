"""Compiles the C++ that a library links beside TVM's own code."""

from pathlib import Path

from tvm_ffi import libinfo

from bitsweep.targets.toolchain import run_tool


def compile_object(compiler: str, source: Path, folder: Path) -> Path:
    """`folder` holds the headers and the files that the source embeds, and gets the result."""
    includes = [f"-I{each}" for each in (folder, *libinfo.include_paths())]
    result = folder / f"{source.stem}.o"
    run_tool(
        [compiler, "-std=c++17", "-fPIC", *includes, f"-Wa,-I{folder}", "-c", source, "-o", result]
    )
    return result
