"""Lays out weights that are stored more narrowly than they are multiplied."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bitsweep.compiler.ir.operands import Storage
from bitsweep.formats import packed_integers

BUNDLE = 8
"""Rows of weights that are packed together, so that any width fills whole bytes."""


def holds(dtype: type, values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(dtype).astype(values.dtype) == values).all())


def _by_group(values: np.ndarray, group: int) -> np.ndarray:
    """OIHW to [output][group][member][tap]. Without groups a whole channel is one."""
    outputs, inputs = values.shape[:2]
    if not group:
        return values.reshape(outputs, 1, -1, 1)
    padded = np.pad(
        values.reshape(outputs, inputs, -1), ((0, 0), (0, -inputs % group), (0, 0)), "edge"
    )
    return padded.reshape(outputs, -1, group, padded.shape[2])


def own_offsets(weights: np.ndarray, group: int = 0) -> np.ndarray:
    """The lowest weight of each [output][group][tap], or zero if that is lower."""
    return np.minimum(_by_group(weights, group).min(axis=2), 0).astype(np.int16)


def scale_group(scales: np.ndarray, block: int) -> int | None:
    """How many input channels share a scale: 0 for all of an output's, None if not whole blocks."""
    if (scales == scales[:, :1, :1, :1]).all():
        return 0
    changes = np.flatnonzero((scales[:, 1:] != scales[:, :-1]).any(axis=(0, 2, 3))) + 1
    group = int(np.gcd.reduce(changes)) or -(-scales.shape[1] // block) * block
    return None if group % block else group


def integer_storage(weights: np.ndarray, needs_zero: bool, group: int = 0) -> Storage | None:
    """The narrowest that holds these integers, if a byte does."""
    low, high = int(weights.min()), int(weights.max())
    if needs_zero:
        low, high = min(low, 0), max(high, 0)
    step = 1 if needs_zero or not (weights & 1).all() else 2
    highest = np.maximum(_by_group(weights, group).max(axis=2), 0).astype(np.int32)
    own_span = int((highest - own_offsets(weights, group)).max())
    for bits in (packed.bits for packed in packed_integers()):
        if (high - low) // step < 2**bits:
            # Where the usual signed range will do, layers of one shape share a kernel.
            is_signed = step == 1 and -(2 ** (bits - 1)) <= low and high < 2 ** (bits - 1)
            return Storage("integer", bits, step, -(2 ** (bits - 1)) if is_signed else low, group)
        if own_span < 2**bits:
            return Storage("integer", bits, 1, None, group)
    return None


@dataclass(frozen=True)
class Packing:
    """A kernel's weights as [panel][row][column][lane], in the order in which it reads them.

    A vector's lanes hold `depth` inputs for each of its output channels, and `repeats` neighbouring
    columns belong to the same channels. Grouped scales need rows of [block][tap][input].
    """

    storage: Storage
    rows: int
    columns: int
    lanes: int
    depth: int
    block: int
    taps: int = 1
    repeats: int = 1

    @property
    def bundles(self) -> int:
        return -(-self.rows // BUNDLE)

    @property
    def size(self) -> int:
        """The weights of one panel, once unpacked."""
        return self.bundles * BUNDLE * self.columns * self.lanes

    @property
    def stored_bytes(self) -> int:
        return self.size * self.storage.bits // 8

    @property
    def table_width(self) -> int:
        return self.columns // self.repeats * self.lanes

    @property
    def table_rows(self) -> int:
        return self.table_row(self.rows - 1) + 1

    def table_row(self, row: Any) -> Any:
        """Where a row's offsets and scales are, among its panel's. Takes arrays and TIR too."""
        group = self.storage.group
        if not group:
            return row * 0
        return row // (group * self.taps) * self.taps + row // self.block % self.taps

    def encode(
        self, ordered: np.ndarray, weights: np.ndarray, scales: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """The kernel's constants. `weights` and `scales` are OIHW, and `ordered` as it reads."""
        storage, constants = self.storage, {}
        values = ordered.reshape(-1, self.rows, self.columns, self.lanes)
        if storage.format != "integer":
            narrow: np.ndarray = self._bundled(values).astype(storage.number_format.weights)
            return {"weights": narrow.ravel().view(np.uint8)}
        if storage.offset is None:
            table = self._table(own_offsets(weights, storage.group), len(values))
            constants["offsets"] = table.ravel()
            by_row = table[:, self.table_row(np.arange(self.rows))]
            by_row = by_row.reshape(len(values), self.rows, -1, self.lanes)
            codes = values - by_row.repeat(self.repeats, axis=2)
        else:
            codes = (values.astype(np.int16) - storage.offset) // storage.step
        if scales is not None:
            table = self._table(_by_group(scales, storage.group)[:, :, 0], len(values))
            constants["scales"] = table.ravel().astype(storage.scales)
        # Only the padding of unused output channels can be out of range.
        codes = self._bundled(np.clip(codes, 0, 2**storage.bits - 1).astype(np.uint8))
        return {"weights": _pack_fields(codes, storage.number_format.fields).ravel(), **constants}

    def _bundled(self, values: np.ndarray) -> np.ndarray:
        """[panel][bundle][column][row][lane]"""
        padded = np.pad(values, ((0, 0), (0, -self.rows % BUNDLE), (0, 0), (0, 0)))
        return padded.reshape(len(values), -1, BUNDLE, *values.shape[2:]).swapaxes(2, 3)

    def _table(self, by_output: np.ndarray, panels: int) -> np.ndarray:
        width = self.table_width // self.depth
        flat = by_output.reshape(len(by_output), -1)
        padded = np.pad(flat, ((0, panels * width - len(flat)), (0, 0)))
        return padded.reshape(panels, width, -1).swapaxes(1, 2).repeat(self.depth, axis=2)


def _pack_fields(codes: np.ndarray, fields: tuple[int, ...]) -> np.ndarray:
    """A field of f bits turns a bundle into f vectors, each of 8 / f neighbouring rows."""
    vectors = []
    for field in fields:
        parts = (codes & 2**field - 1).reshape(*codes.shape[:3], field, -1, codes.shape[-1])
        shifts = np.arange(0, 8, field, dtype=np.uint8)[:, None]
        vectors.append(np.bitwise_or.reduce(parts << shifts, axis=-2))
        codes = codes >> field
    return np.concatenate(vectors, axis=-2)
