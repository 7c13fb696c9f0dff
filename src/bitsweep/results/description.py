"""The describe step: gives compiled code the task and the preprocessing that go with it."""

import os
import shutil
from pathlib import Path

from bitsweep.results import library
from bitsweep.results.inputs import DrawnInputs
from bitsweep.support.files import atomically


def describe_library(code_path: Path, inputs_path: Path, library_path: Path) -> None:
    """Copies the compile step's library, with the model as the inputs at `inputs_path` state it."""
    info, drawn = library.read_info(code_path), DrawnInputs.read(inputs_path)
    info.model, info.preprocessing = drawn.inputs.model, drawn.inputs.preprocessing
    info.tokenizer = drawn.tokenizer or info.tokenizer
    with atomically(library_path) as partial:
        shutil.copy(code_path, partial)
        os.truncate(partial, library.code_bytes(code_path))
        library.append_info(partial, info)
