"""A CUDA library's program: its kernels' source, and every launch with its arguments."""

from math import prod
from typing import Literal

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np

from bitsweep.results.record import Fields

Space = Literal["number", "arena", "weights", "cache"]
"""What an argument is: a plain number, or an offset into one of a session's three memories."""


class Placed(Fields):
    space: Space
    offset: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize


class Launch(Fields):
    """One that `overlaps` may start before the kernel before it has ended."""

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    overlaps: bool
    arguments: list[tuple[Space, int]]


class Call(Fields):
    """Of one of the library's functions, which makes `count` launches from the `first`."""

    name: str
    first: int
    count: int
    results: list[Placed]


class Entry(Call):
    """`main`, `prefill` or `decode`. Each runs as one CUDA graph."""

    inputs: list[Placed]
    calls: list[Call]


class CudaProgram(Fields):
    """The weights start with their digest, by which they are found in a library.

    `fault_messages` has each guard's error by its number, as a printf format.
    """

    arch: str
    source: str
    launches: list[Launch]
    entries: dict[str, Entry]
    arena_bytes: int
    weights_bytes: int
    weights_digest: str
    fault_messages: dict[int, str] = {}

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(each.kernel for each in self.launches))
