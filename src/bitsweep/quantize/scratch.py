"""The folder for what a step cannot keep in memory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from bitsweep.graph.external import is_large, load_model, move_to_disk


@contextmanager
def scratch_folder(out_path: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next run removes what a killed one left."""
    folder = out_path.with_name(f".{out_path.name}.scratch")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def load_mapped(path: Path, folder: Path) -> onnx.ModelProto:
    """With its weights in a file, so that no copy, rewrite or session has to carry them."""
    model = load_model(path)
    if not is_large(model):
        move_to_disk(model, (folder / "float.data").resolve())
    return model
