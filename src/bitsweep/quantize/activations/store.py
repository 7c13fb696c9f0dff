"""Tensors' values for every calibration batch, in memory up to a budget and on disk past it."""

import tempfile
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MOST_BYTES_IN_MEMORY = 2**31


@dataclass(frozen=True)
class _OnDisk:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class _File:
    """It has no name, so a killed run leaves none behind."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, array: np.ndarray) -> _OnDisk:
        offset = self._file.seek(0, 2)
        self._file.write(array.ravel().view(np.uint8).data)
        return _OnDisk(offset, array.shape, array.dtype)

    def read_into(self, entry: _OnDisk, array: np.ndarray) -> None:
        self._file.seek(entry.offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)


class ActivationStore:
    """A list of arrays for each tensor. Those that pass the budget go to files in `folder`."""

    def __init__(self, folder: Path | None, budget: int | None = None) -> None:
        self._folder = folder
        self._free_bytes = MOST_BYTES_IN_MEMORY if budget is None else budget
        self._entries: dict[str, list[np.ndarray | _OnDisk]] = {}
        self._files: dict[str, _File] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def append(self, values: Mapping[str, np.ndarray]) -> None:
        for name, array in values.items():
            entries = self._entries.setdefault(name, [])
            if array.nbytes <= self._free_bytes:
                self._free_bytes -= array.nbytes
                entries.append(array)
                continue
            if name not in self._files:
                self._files[name] = _File(self._folder)
            entries.append(self._files[name].write(array))

    def read(self, name: str, index: int) -> np.ndarray:
        entry = self._entries[name][index]
        return entry if isinstance(entry, np.ndarray) else self.stacked(name, [index])[0, ...]

    def read_all(self, name: str) -> Iterable[np.ndarray]:
        return (self.read(name, index) for index in range(len(self._entries[name])))

    def stacked(self, name: str, indices: Sequence[int]) -> np.ndarray:
        """These arrays, which must be alike, along a new first axis."""
        entries = [self._entries[name][index] for index in indices]
        result = np.empty((len(entries), *entries[0].shape), entries[0].dtype)
        for position, entry in enumerate(entries):
            if isinstance(entry, np.ndarray):
                result[position] = entry
            else:
                self._files[name].read_into(entry, result[position, ...])
        return result

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._entries.keys() - names:
            entries = self._entries.pop(name)
            self._free_bytes += sum(x.nbytes for x in entries if isinstance(x, np.ndarray))
            self._files.pop(name, None)
