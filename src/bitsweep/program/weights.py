"""A program's constants as one block of bytes, which a library embeds."""

import hashlib
import mmap
from pathlib import Path

import numpy as np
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
            data = tensor.numpy().ravel().view(np.uint8)
            digest = hashlib.sha256(data).digest()
            if digest not in self._by_digest:
                self._by_digest[digest] = self.size, tensor
                self.size += self.aligned(data.nbytes or 1)
            self._offsets[tensor], _ = self._by_digest[digest]
        return self._offsets[tensor]

    def write(self, folder: Path) -> None:
        with (folder / WEIGHTS_FILE).open("wb") as file:
            file.write(WEIGHTS_MARK.encode())
            for offset, tensor in self._by_digest.values():
                file.seek(offset)
                file.write(tensor.numpy().tobytes())
            file.truncate(self.size)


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
