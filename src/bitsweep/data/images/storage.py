"""Lists and reads the members of tar, zip and parquet files in place, without unpacking them."""

import lzma
import tarfile
import threading
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from bitsweep.data.images.image_set import Entry
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import fingerprint

ARCHIVES = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zip")
_DAMAGE = (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile)
_END_OF_TAR = bytes(tarfile.BLOCKSIZE)
_ROWS_AT_ONCE = 16
_BUFFER_BYTES = 2**20
_ONE_READER = threading.Lock()


@contextmanager
def naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, zlib.error, lzma.LZMAError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(":")
        raise BitsweepError(f"{path} is damaged or cut off ({cause}). Fetch it again.") from error


def _starts_with(path: str, mark: bytes) -> bool:
    with open(path, "rb") as file:
        return file.read(len(mark)) == mark


def members(path: str) -> list[Entry]:
    """The files in an archive. Its kind is told from its content, as names mislead."""
    with naming_damage(path):
        if _starts_with(path, b"PK"):
            with zipfile.ZipFile(path) as zipped:
                files = (member for member in zipped.infolist() if not member.is_dir())
                return [Entry(path, member=f.filename, offset=f.header_offset) for f in files]
        with tarfile.open(path) as tar:
            plain = (member for member in tar if member.isfile())
            entries = [Entry(path, member=f.name, offset=f.offset_data, size=f.size) for f in plain]
            # tarfile takes a cut between two members, or a broken header, for the end.
            stream: Any = tar.fileobj
            stream.seek(tar.offset)
            if stream.read(len(_END_OF_TAR)) != _END_OF_TAR:
                raise EOFError("it has no end mark")
            return entries


def read_bytes(entry: Entry) -> bytes:
    """Members of a compressed file or a table are quick to read only in order of `position`."""
    if not entry.member:
        return Path(entry.path).read_bytes()
    with _ONE_READER, naming_damage(entry.path):
        return _reader(entry.path, fingerprint(Path(entry.path)))(entry)


@lru_cache(2)
def _reader(path: str, _version: str) -> Callable[[Entry], bytes]:
    if _starts_with(path, b"PAR1"):
        return _Rows(path).read
    if _starts_with(path, b"PK"):
        zipped = zipfile.ZipFile(path)
        return lambda entry: zipped.read(entry.member)
    tar: Any = tarfile.open(path)  # noqa: SIM115 (it stays open for the next member)

    def read(entry: Entry) -> bytes:
        tar.fileobj.seek(entry.offset)
        return bytes(tar.fileobj.read(entry.size))

    return read


class _Rows:
    """Holds a few rows of a parquet file at a time."""

    def __init__(self, path: str) -> None:
        from pyarrow import parquet

        self._file = parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        self._batches: Iterator[Any] = iter(())
        self._images: list[dict[str, bytes | None]] = []
        self._first = self._group_end = 0
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._starts = list(accumulate((group.num_rows for group in groups), initial=0))

    def read(self, entry: Entry) -> bytes:
        if not self._first <= entry.offset < self._group_end:
            self._enter_group(entry.offset)
        while entry.offset >= self._first + len(self._images):
            self._first += len(self._images)
            self._images = next(self._batches).column("image").to_pylist()
        return (self._images[entry.offset - self._first] or {}).get("bytes") or b""

    def _enter_group(self, row: int) -> None:
        group = bisect_right(self._starts, row) - 1
        self._first, self._group_end = self._starts[group : group + 2]
        self._images = []
        self._batches = self._file.iter_batches(
            _ROWS_AT_ONCE, [group], ["image"], use_threads=False
        )
