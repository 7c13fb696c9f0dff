"""A library that is cut off is refused, as loading it would crash the process."""

import shutil
import subprocess
import sys

import numpy._core._multiarray_umath as any_library


def test_a_truncated_library_is_never_loaded(tmp_path):
    path = shutil.copyfile(any_library.__file__, tmp_path / "model.so")
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size // 4)
    script = """
from pathlib import Path
from bitsweep.measure.artifact import Artifact
from bitsweep.runtimes.runner import without_compiler
without_compiler()
Artifact("tvm", Path("model.so"), 1).open(1)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "model.so is cut off" in result.stderr
