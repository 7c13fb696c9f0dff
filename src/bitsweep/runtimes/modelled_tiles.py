"""Lets this process run AMX's machine code on a CPU that has all of its other instructions."""

import ctypes
import tempfile
from functools import cache
from pathlib import Path

from bitsweep.support.errors import BitsweepError
from bitsweep.targets.toolchain import run_tool

_SOURCE = Path(__file__).with_name("modelled_tiles.c")
_OPTIONS = "-x", "c", "-std=gnu11", "-O3", "-march=native", "-shared", "-fPIC"


@cache
def model_tiles() -> None:
    """It must come before the library is loaded, which is when that looks for the model."""
    with tempfile.TemporaryDirectory() as folder:
        run_tool(["g++", *_OPTIONS, _SOURCE, "-o", path := Path(folder, "tiles.so")])
        if ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL).bitsweep_model_tiles():
            raise BitsweepError("This process may not handle SIGILL, so it cannot model AMX.")
