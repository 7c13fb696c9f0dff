"""A program's constants as one block of bytes, which a library embeds."""

import ctypes
import hashlib
import mmap
from math import prod
from pathlib import Path
from typing import BinaryIO

import tvm

from bitsweep.results.program import Program
from bitsweep.support.errors import BitsweepError

WEIGHTS_FILE, WEIGHTS_SYMBOL = "weights.bin", "bitsweep_weights"
WEIGHTS_MARK = "The weights of a bitsweep library follow."


class WeightStore:
    """It starts with the mark, and holds equal bytes once."""

    def __init__(self, alignment: int) -> None:
        self.alignment = alignment
        self.size = self.aligned(len(WEIGHTS_MARK))
        self._offsets: dict[tvm.runtime.Tensor, int] = {}
        self._by_digest: dict[bytes, tuple[int, tvm.runtime.Tensor]] = {}

    def __contains__(self, tensor: tvm.runtime.Tensor) -> bool:
        return tensor in self._offsets

    def aligned(self, size: int) -> int:
        return size + -size % self.alignment

    def offset_of(self, tensor: tvm.runtime.Tensor) -> int:
        if tensor not in self._offsets:
            data = bytes_in(tensor)
            digest = hashlib.sha256(data).digest()
            if digest not in self._by_digest:
                self._by_digest[digest] = self.size, tensor
                self.size += self.aligned(data.nbytes or 1)
            self._offsets[tensor], _ = self._by_digest[digest]
        return self._offsets[tensor]

    def write(self, folder: Path) -> None:
        with (folder / WEIGHTS_FILE).open("wb") as file:
            self.write_into(file, 0)
            file.truncate(self.size)

    def write_into(self, file: BinaryIO, start: int) -> None:
        """The gaps between the tensors are left as they are."""
        file.seek(start)
        file.write(WEIGHTS_MARK.encode())
        for offset, tensor in self._by_digest.values():
            file.seek(start + offset)
            file.write(bytes_in(tensor))


def bytes_in(tensor: tvm.runtime.Tensor) -> memoryview:
    """A view, which the tensor must outlive."""
    size = prod(tensor.shape) * tvm.DataType(str(tensor.dtype)).itemsize
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()))


def copy_weights(library: Path, program: Program, folder: Path) -> None:
    """Writes the file that the library embedded."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
        start = whole.find(program.weights_mark.encode())
        if start < 0:
            raise BitsweepError(f"{library} is damaged. Compile it again.")
        with memoryview(whole) as view:
            (folder / WEIGHTS_FILE).write_bytes(view[start : start + program.weights_bytes])


def embedding(symbol: str, alignment: int) -> str:
    """C that gives the file of weights this symbol. The assembler looks for the file.

    One that starts with `.L` is known only in its own object file.
    """
    linkage = "" if symbol.startswith(".L") else f".globl {symbol}\\n.hidden {symbol}\\n"
    return f"""\
/* On x86 a large section lies after all others, which stay within reach of 32-bit offsets. */
#ifdef __x86_64__
#define WEIGHTS_SECTION ".lrodata, \\"al\\""
#else
#define WEIGHTS_SECTION ".rodata"
#endif
__asm__(".pushsection " WEIGHTS_SECTION "\\n.balign {alignment}\\n"
        "{linkage}{symbol}: .incbin \\"{WEIGHTS_FILE}\\"\\n.popsection");
"""
