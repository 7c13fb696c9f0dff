"""Runs nvcc on parts of a library's kernels, which it can compile at once and keep apart."""

import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.cache import cached
from bitsweep.targets import nvcc
from bitsweep.targets.toolchain import require_nvcc, run_tool

KERNELS_IN_A_PART = 8
"""nvcc takes as long to start as it takes for three kernels."""
_LENGTH = struct.Struct("<Q")


def build_in_parts(prelude: str, kernels: Sequence[str], arch: str, context: Context) -> nvcc.Image:
    """The parts' fatbins follow each other, and so does their PTX. The session loads them all."""
    count = max(-(-len(kernels) // KERNELS_IN_A_PART), 1)
    # Neighbours are alike in cost, so they go to different parts.
    sources = ["\n".join([prelude, *kernels[first::count]]) for first in range(count)]
    build = partial(_image_of, arch=arch, cache_folder=context.cache_folder)
    with ThreadPoolExecutor(context.processes) as pool:
        fatbins, listings = zip(*pool.map(build, sources), strict=True)
    return nvcc.Image(b"".join(fatbins), "\n".join(listings))


def _image_of(source: str, arch: str, cache_folder: Path | None) -> nvcc.Image:
    if cache_folder is None:
        return nvcc.build_image(source, arch)

    def build() -> bytes:
        image = nvcc.build_image(source, arch)
        return _LENGTH.pack(len(image.fatbin)) + image.fatbin + image.ptx.encode()

    compiler = run_tool([require_nvcc(), "--version"]), Path(nvcc.__file__).read_text()
    stored = cached(cache_folder, [source, arch, *compiler], build)
    end = _LENGTH.size + _LENGTH.unpack_from(stored)[0]
    return nvcc.Image(stored[_LENGTH.size : end], stored[end:].decode())
