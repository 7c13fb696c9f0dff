"""Imported before TVM, this saves the seconds that TVM would spend on importing torch."""

import importlib
import os
import sys

from bitsweep.support.variables import RUNTIME_ONLY_VARIABLE

if "torch" not in sys.modules:
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm" if os.environ.get(RUNTIME_ONLY_VARIABLE) else "tvm.relax")
    finally:
        del sys.modules["torch"]
