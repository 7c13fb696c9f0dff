"""A batch that repeats a few samples. Only those need a reference, if all copies fare alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitsweep.results.model import ModelInfo


def filling_order(samples: int, batch: int) -> list[int]:
    """Which sample each row gets. Each round starts one later, so that no stride meets only one."""
    return [(row + row // samples) % samples for row in range(batch)]


@dataclass(frozen=True)
class Repeats:
    """`order` has the sample of each row, and `samples` are a batch of them, once each."""

    order: np.ndarray
    samples: list[np.ndarray]
    is_batched: Sequence[bool]

    @staticmethod
    def of(arrays: list[np.ndarray], model: ModelInfo) -> Repeats | None:
        """None unless the file can run the samples alone, and they are at most half the rows."""
        is_batched = [tensor.shape[:1] == (1,) for tensor in model.inputs]
        batched = [array for array, has_rows in zip(arrays, is_batched, strict=True) if has_rows]
        if model.fixed_batch or len(set(map(len, batched))) != 1:
            return None
        numbers: dict[bytes, int] = {}
        rows = (b"".join(part.tobytes() for part in row) for row in zip(*batched, strict=True))
        order = np.array([numbers.setdefault(row, len(numbers)) for row in rows])
        if not 0 < 2 * len(numbers) <= len(order):
            return None
        return Repeats(order, _rows(arrays, is_batched, _first_rows(order)), is_batched)

    @property
    def batch(self) -> list[np.ndarray]:
        return _rows(self.samples, self.is_batched, self.order)

    def reordered(self) -> Iterator[Repeats]:
        """Any two rows that share a sample have different ones in one of these orders.

        So a kernel that takes one row for another is seen.
        """
        count = int(self.order.max()) + 1
        earlier_copies = np.array(
            [np.count_nonzero(self.order[:row] == sample) for row, sample in enumerate(self.order)]
        )
        while count > 1 and earlier_copies.any():
            earlier_copies, digits = np.divmod(earlier_copies, count)
            yield replace(self, order=(self.order + digits) % count)

    def without_copies(self, array: np.ndarray) -> np.ndarray:
        """The array for `samples`, or the whole of it if no axis has the rows, bit for bit alike.

        The rows may be merged with another axis, as they are with tokens or heads.
        """
        size, first_rows = len(self.order), _first_rows(self.order)
        copies = [(row, first) for row, first in enumerate(first_rows[self.order]) if row != first]
        for axis, length in enumerate(array.shape):
            if not length or length % size:
                continue
            before, after = array.shape[:axis], array.shape[axis + 1 :]
            for outer, inner in dict.fromkeys([(1, length // size), (length // size, 1)]):
                split = array.reshape(*before, outer, size, inner, *after)
                rows = np.moveaxis(split.view(f"u{array.itemsize}"), axis + 1, 0)
                if all(np.array_equal(rows[row], rows[first]) for row, first in copies):
                    kept = np.stack([rows[row] for row in first_rows], axis + 1).view(array.dtype)
                    shorter = length // size * len(first_rows)
                    return kept.reshape(*before, shorter, *after)
        return array


def _first_rows(order: np.ndarray) -> np.ndarray:
    return np.unique(order, return_index=True)[1]


def _rows(
    arrays: list[np.ndarray], is_batched: Sequence[bool], rows: np.ndarray
) -> list[np.ndarray]:
    pairs = zip(arrays, is_batched, strict=True)
    return [array[rows] if has_rows else array for array, has_rows in pairs]
