"""Imported before TVM, this saves the seconds that TVM would spend on importing torch."""

import importlib
import os
import sys

if "torch" not in sys.modules:
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm" if os.environ.get("TVM_USE_RUNTIME_LIB") else "tvm.relax")
    finally:
        del sys.modules["torch"]
