"""A library is linked with a hole for its weights, which are then written straight into it.

The assembler and the linker would each read and write all of them.
"""

import mmap
from pathlib import Path

from bitsweep.program.weights import WEIGHTS_MARK, WEIGHTS_SYMBOL, WeightStore
from bitsweep.support.errors import BitsweepError
from bitsweep.targets.toolchain import run_binutil

_END_MARK = "They end here."


def reservation(weights: WeightStore) -> str:
    """C whose object file must go through `make_read_only`."""
    return f"""\
/* On x86 a large section lies after all others, which stay within reach of 32-bit offsets. */
#ifdef __x86_64__
#define SECTION(name, type) ".pushsection " #name ".lrodata, \\"al\\", %" #type "\\n"
#else
#define SECTION(name, type) ".pushsection " #name ".rodata, \\"a\\", %" #type "\\n"
#endif
__asm__(SECTION(mark, progbits) ".balign {weights.alignment}\\n"
        ".globl {WEIGHTS_SYMBOL}\\n.hidden {WEIGHTS_SYMBOL}\\n"
        "{WEIGHTS_SYMBOL}: .ascii \\"{WEIGHTS_MARK}\\"\\n.popsection\\n"
        SECTION(hole, nobits) ".skip {weights.size - len(WEIGHTS_MARK)}\\n.popsection\\n"
        SECTION(end, progbits) ".ascii \\"{_END_MARK}\\"\\n.popsection");
"""


def make_read_only(object_file: Path, linker: str) -> None:
    """Gives the sections the names of constants, under which the assembler would fill the hole."""
    options = [
        f"--rename-section={part}{kind}={kind}.weights_{part}"
        for part in ("mark", "hole", "end")
        for kind in (".lrodata", ".rodata")
    ]
    run_binutil(linker, "objcopy", *options, object_file)


def fill(library: Path, weights: WeightStore) -> None:
    with library.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
            start = whole.find(WEIGHTS_MARK.encode())
        file.seek(start + weights.size)
        if start < 0 or file.read(len(_END_MARK)) != _END_MARK.encode():
            raise BitsweepError("The linker left no room for the weights. Use GNU's ld.")
        weights.write_into(file, start)
