"""program.json: a CPU library's table of calls. With kernels.o beside it, it can be exported."""

from pathlib import Path

from bitsweep.results.model import SizeRange
from bitsweep.results.record import Fields, Result

PROGRAM_FILE, KERNELS_FILE = "program.json", "kernels.o"


class GivenBuffer(Fields):
    """Each of its `sizes` is C, in which the function's open sizes are `open[i]`."""

    dtype: str
    item_bytes: int
    sizes: list[str]
    usual: list[int]
    largest_bytes: int


class Function(Fields):
    """The caller gives its `buffers`: first the parameters. `results` are positions among them."""

    number: int
    open_sizes: list[SizeRange]
    buffers: list[GivenBuffer]
    parameters: int
    results: list[int]


class Program(Result):
    """In the library with this `code_digest`, the weights follow the `weights_mark`.

    No thread's kernel needs more than `scratch_bytes` of its own. `runtime` holds the C headers
    that run the `tables`, by their names.
    """

    code_digest: str
    linker: str
    qemu: str | None
    runtime: dict[str, str]
    tables: str
    functions: dict[str, Function]
    scratch_bytes: int
    weights_mark: str
    weights_bytes: int


def remove_program(library: Path) -> None:
    for name in (PROGRAM_FILE, KERNELS_FILE):
        library.with_name(name).unlink(missing_ok=True)
