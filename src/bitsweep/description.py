"""What a library says about itself. It follows the code, and is read without loading that."""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitsweep.errors import BitsweepError
from bitsweep.files import FORMAT

_MARK = b"bitsweep"
_END = struct.Struct(f"<Q{len(_MARK)}s")


def append_description(library: Path, description: Mapping[str, Any]) -> None:
    packed = zlib.compress(json.dumps({"format": FORMAT, **description}).encode())
    with library.open("ab") as file:
        file.write(packed + _END.pack(len(packed), _MARK))


def is_described(library: Path) -> bool:
    with library.open("rb") as file:
        file.seek(max(0, library.stat().st_size - len(_MARK)))
        return file.read() == _MARK


def read_description(library: Path) -> dict[str, Any]:
    if not library.is_file():
        problem = "is no file" if library.exists() else "does not exist"
        raise BitsweepError(f"{library} {problem}. Name a model.so under results/runs/.")
    if library.suffix.lower() == ".onnx":
        raise BitsweepError(f"{library} is not compiled yet. `bitsweep compile` makes its library.")
    try:
        with library.open("rb") as file:
            file.seek(-_END.size, os.SEEK_END)
            size, mark = _END.unpack(file.read())
            if mark != _MARK:
                raise ValueError("no mark")
            file.seek(-_END.size - size, os.SEEK_END)
            description: dict[str, Any] = json.loads(zlib.decompress(file.read(size)))
    except (OSError, ValueError, zlib.error) as error:
        raise BitsweepError(
            f"{library} is no library of bitsweep's, or was cut off or stripped. Compile it again."
        ) from error
    if description["format"] != FORMAT:
        raise BitsweepError(
            f"{library} has format {description['format']}: it needs a newer bitsweep."
        )
    return description
