"""Keeps what a compiler made, under a digest of all that it was made from."""

import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from bitsweep.support.files import atomically


def cached(folder: Path | None, sources: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """`sources` must decide what `make` gives. Any number of processes may share the folder."""
    if folder is None:
        return make()
    path = folder / hashlib.sha256(json.dumps(sources).encode()).hexdigest()
    # zlib's checksum shows a file that was damaged, which is then made again.
    with suppress(FileNotFoundError, zlib.error):
        return zlib.decompress(path.read_bytes())
    made = make()
    with atomically(path) as partial:
        partial.write_bytes(zlib.compress(made, level=1))
    return made
