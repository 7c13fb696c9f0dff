"""What a backend makes of a module whose functions only allocate tensors and call kernels."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tvm

from bitsweep.compiler.context import Context
from bitsweep.compiler.pipeline import settings_of
from bitsweep.results.program import Program
from bitsweep.results.target import ProbedTarget


class Library(ABC):
    """Without a `program`, TVM's virtual machine calls the kernels.

    `watched` names the function that shows them as it runs.
    """

    executable: tvm.runtime.Executable
    program: Program | None
    watched = "main"

    @abstractmethod
    def __init__(self, calls: tvm.IRModule, context: Context) -> None: ...

    @classmethod
    def in_process(cls, calls: tvm.IRModule, context: Context) -> tvm.runtime.Executable:
        """What runs without being linked, on TVM's own runtime if need be."""
        return cls(calls, context).executable

    def object_files(self, folder: Path) -> list[Path]:
        """What it links beside TVM's own code."""
        return []

    def link(self, path: Path, scratch: Path, linker: str) -> None:
        addons = list(map(str, self.object_files(scratch)))
        # TVM gives these options only to a file whose name ends in .so.
        options = ["-shared", "-fPIC"]
        # gold would move the hole that is left for the weights.
        options.append("-fuse-ld=bfd")
        self.executable.export_library(
            str(path), cc=linker, addons=addons, workspace_dir=str(scratch), options=options
        )

    @abstractmethod
    def write_companions(
        self, path: Path, scratch: Path, digest: str, probed: ProbedTarget
    ) -> None:
        """The files that lie beside the library at `path`, which was linked in `scratch`."""

    @abstractmethod
    def dump_code(self, path: Path, folder: Path) -> None:
        """Each kernel as people can read it."""


@contextmanager
def generating_code(context: Context) -> Iterator[None]:
    started = time.perf_counter()
    with settings_of(context):
        yield
    seconds = time.perf_counter() - started
    context.pass_seconds.append(("code", "TIR lowering and code generation", seconds))
