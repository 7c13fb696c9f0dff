"""The number formats of a layer's operands: its source, its weights and its sums."""

from dataclasses import dataclass
from typing import Literal

from bitsweep.formats import FORMATS, NumberFormat, format_of

WORD_MIDDLE = 2**15
"""Is taken from 16-bit activations before they are multiplied, which makes them signed."""
MOST_WORD_PRODUCTS = 2**16
LARGEST_SMALL = 15, 14
"""Of a source and of weights whose Winograd F(2,3) transforms still fit in bytes."""
Half = Literal["float16", "bfloat16"]


@dataclass(frozen=True)
class Storage:
    """Weights that are stored more narrowly than they are multiplied.

    `format` is "integer", or the name of a float's row in `FORMATS`.
    An integer is `offset` + `step` * code. Without an offset, each output channel, or each `group`
    of its inputs, has its own. Each group has a scale too, of the type `scales`.
    """

    format: str
    bits: int
    step: int = 1
    offset: int | None = None
    group: int = 0
    scales: Literal["float16", "float32"] = "float16"

    @property
    def number_format(self) -> NumberFormat:
        return (
            format_of(self.format, self.bits) if self.format == "integer" else FORMATS[self.format]
        )


@dataclass(frozen=True)
class SourceFormat:
    """What the type of the source's layout does not tell.

    Floats are first rounded to the type `rounding`. If it `rounds_blocks`, they are rounded to
    bytes, with a scale for each block of inputs. Integers can be multiplied bit by bit if they
    have `bits`, which hold each stored value less the `lowest`.
    """

    rounding: Half | None = None
    rounds_blocks: bool = False
    bits: int = 0
    lowest: int = 0


@dataclass(frozen=True)
class WeightFormat:
    """They are multiplied as `dtype`, and are stored so too unless they have a `storage`."""

    dtype: Literal["float32", "int8", "int16"] = "float32"
    storage: Storage | None = None

    @property
    def stored(self) -> Storage:
        if self.storage is None:
            raise TypeError(f"{self} has no narrow weights")
        return self.storage

    @property
    def bits(self) -> int:
        plain = {"float32": 32, "int16": 16, "int8": 8}
        return self.storage.bits if self.storage else plain[self.dtype]


@dataclass(frozen=True)
class SumFormat:
    """Facts about integer sums, which unlock faster arithmetic.

    `bits` is the signed width that holds every sum: 64 for a source of 16 bits. If `pairs_fit`, no
    neighbouring pair of products can overflow 16 bits. If it `has_small_factors`, no stored value
    or weight passes `LARGEST_SMALL` in size. With `fixed_point`, the sums are requantized in
    integers where the epilogue allows.
    """

    bits: int = 32
    pairs_fit: bool = False
    has_small_factors: bool = False
    fixed_point: bool = False
