"""What a kernel computes, and the choices that decide how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Generic, Literal, TypeVar

from bitsweep.compiler.ir.layout import NO_MARGINS, Layout, Margins
from bitsweep.formats import FORMATS, NumberFormat, format_of

WORD_MIDDLE = 2**15
"""Is taken from 16-bit activations before they are multiplied, which makes them signed."""
MOST_WORD_PRODUCTS = 2**16
LARGEST_SMALL = 15, 14
"""Of a source and of weights whose Winograd F(2,3) transforms still fit in bytes."""
OPERATORS: dict[str, type[Operator]] = {}
"""Every subclass, by its name."""
CHOICES: dict[str, type[Choice]] = {}
"""Every subclass, by its `record_name`."""


@dataclass(frozen=True)
class Window:
    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: Margins = NO_MARGINS

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]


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


class Operator(ABC):
    """What a kernel computes before its epilogue. A subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        OPERATORS[cls.__name__] = cls

    @abstractmethod
    def names(self, kernel: Kernel) -> tuple[str, str]:
        """For people: what it is, and its size, such as conv3x3s2_64to128 and 28x28."""

    @property
    def sources(self) -> int:
        return 1

    @property
    def only_picks(self) -> bool:
        """Whether each value of its result is one of its sources'."""
        return False

    def origins(self, kernel: Kernel) -> Sequence[int] | None:
        """The source of each channel, if it can read integers and dequantize its result."""
        return None

    def writes_planes(self, kernel: Kernel) -> bool:
        """Whether its result can be planar, if it has no epilogue."""
        return False

    def takes_rows(self, kernel: Kernel) -> bool:
        """Whether its code takes any number of rows. Any other is run image by image."""
        return False

    def multiply_adds(self, kernel: Kernel) -> int:
        return kernel.weight_count * kernel.dst.pixels

    def source_bytes(self, kernel: Kernel) -> int:
        """Less what a stride skips."""
        window = kernel.window
        skipped = prod(-(-s // k) for s, k in zip(window.stride, window.size, strict=True))
        return sum(source.nbytes for source in kernel.sources) // skipped

    def matrix_product(self, kernel: Kernel) -> tuple[int, int, int, int] | None:
        """The batch, M, N and K, if it is one."""
        return None

    def permuted(self, axes: Sequence[int]) -> Operator | None:
        """The same, with the axes before its channels stored in this order, if that is free."""
        return None


def _windowed_names(kind: str, kernel: Kernel, is_by_rows: bool) -> tuple[str, str]:
    window, dst = kernel.window, kernel.dst
    channels = f"{kernel.src.channels}to{dst.channels}"
    if is_by_rows:
        return f"{kind}_{channels}", str(dst.pixels)
    shape = f"{window.size[0]}x{window.size[1]}s{window.stride[0]}"
    return f"{kind}{shape}_{channels}", f"{dst.height}x{dst.width}"


@dataclass(frozen=True)
class Conv(Operator):
    """A convolution. A dense layer is one over 1x1 images, with its rows as the batch.

    Two facts about integer weights unlock faster arithmetic: `pairs_fit`, that no neighbouring
    pair of products can overflow 16 bits, and `sum_bits`, the signed width that holds every sum.
    A source of 16 bits has sums of 64. A kernel can be bit-serial if it has `source_bits`, which
    hold each stored value less `source_low`. If it `is_small`, no stored value or weight passes
    `LARGEST_SMALL` in size. A float source is first rounded to `rounding`.
    With `fixed_point`, it requantizes in integers where its epilogue allows. One that
    `rounds_blocks` rounds its float source to bytes, with a scale for each block of inputs.
    """

    window: Window
    groups: int = 1
    weights: Literal["float32", "int8", "int16"] = "float32"
    pairs_fit: bool = False
    sum_bits: int = 32
    storage: Storage | None = None
    rounding: Half | None = None
    source_bits: int = 0
    source_low: int = 0
    fixed_point: bool = False
    rounds_blocks: bool = False
    is_small: bool = False

    def takes_rows(self, kernel: Kernel) -> bool:
        return self.window == Window() and self.groups == 1 and not self.source_bits

    def names(self, kernel: Kernel) -> tuple[str, str]:
        is_dense = bool(self.matrix_product(kernel))
        kind = "dense" if is_dense else "depthwise" if kernel.is_depthwise else "conv"
        return _windowed_names(kind, kernel, is_dense)

    def matrix_product(self, kernel: Kernel) -> tuple[int, int, int, int] | None:
        src, dst = kernel.src, kernel.dst
        is_dense = self.window == Window() and src.height == src.width == 1
        return (1, dst.pixels, dst.channels, src.channels) if is_dense else None

    @property
    def stored(self) -> Storage:
        if self.storage is None:
            raise TypeError(f"{self} has no narrow weights")
        return self.storage

    @property
    def weight_bits(self) -> int:
        plain = {"float32": 32, "int16": 16, "int8": 8}
        return self.storage.bits if self.storage else plain[self.weights]


@dataclass(frozen=True)
class Pool(Operator):
    """Pooling. A 1x1 window leaves only the epilogue, which makes an elementwise kernel."""

    window: Window
    reduction: Literal["max", "mean"]
    counts_padding: bool = False

    def names(self, kernel: Kernel) -> tuple[str, str]:
        is_pointwise = self.window == Window()
        return _windowed_names(
            "elementwise" if is_pointwise else f"{self.reduction}pool", kernel, is_pointwise
        )

    @property
    def only_picks(self) -> bool:
        return self.reduction == "max"

    def takes_rows(self, kernel: Kernel) -> bool:
        return self == ELEMENTWISE


ELEMENTWISE = Pool(Window(), "max")


@dataclass(frozen=True)
class Concat(Operator):
    """Joins the channels of `parts` sources."""

    parts: int

    def names(self, kernel: Kernel) -> tuple[str, str]:
        dst = kernel.dst
        return f"concat_{self.parts}into{dst.channels}", f"{dst.height}x{dst.width}"

    @property
    def sources(self) -> int:
        return self.parts

    @property
    def only_picks(self) -> bool:
        return True

    def origins(self, kernel: Kernel) -> Sequence[int]:
        return [n for n, source in enumerate(kernel.sources) for _ in range(source.channels)]


AnyOperator = TypeVar("AnyOperator", bound=Operator)


@dataclass(frozen=True)
class Kernel(Generic[AnyOperator]):
    """Everything about a kernel but its numbers.

    `operands` are its further sources, and then the epilogue's tensors. One of those with a
    single pixel in each image is used at every pixel. If it `is_open`, the batch of its layouts is
    only the usual one, and its tensors have a row for each image.
    """

    op: AnyOperator
    src: Layout
    dst: Layout
    operands: tuple[Layout, ...] = ()
    is_open: bool = False

    def with_batch(self, batch: int, is_open: bool = False) -> Kernel[AnyOperator]:
        src, dst, *operands = (
            replace(x, batch=batch) for x in (self.src, self.dst, *self.operands)
        )
        return Kernel(self.op, src, dst, tuple(operands), is_open)

    @property
    def has_open_rows(self) -> bool:
        layouts = self.src, self.dst, *self.operands
        are_rows = all(each.block_stride == self.block for each in layouts)
        return self.is_open and are_rows and self.op.takes_rows(self)

    @property
    def sources(self) -> tuple[Layout, ...]:
        return (self.src, *self.operands)[: self.op.sources]

    @property
    def block(self) -> int:
        """How many channels are stored together. A source with very few may have fewer."""
        return self.dst.block

    @property
    def window(self) -> Window:
        return getattr(self.op, "window", Window())

    @property
    def is_integer(self) -> bool:
        return "float" not in self.src.dtype

    @property
    def half_source(self) -> Half | None:
        """The type that it rounds its source to, if it can also multiply in that type."""
        if not isinstance(conv := self.op, Conv):
            return None
        fits = self.is_depthwise or (conv.storage and conv.storage.format == conv.rounding)
        return conv.rounding if fits else None

    @property
    def is_depthwise(self) -> bool:
        groups = self.op.groups if isinstance(self.op, Conv) else 1
        return 1 < groups == self.src.channels == self.dst.channels

    @property
    def conv(self) -> Conv:
        if not isinstance(self.op, Conv):
            raise TypeError(f"{self.op} is not a convolution")
        return self.op

    @property
    def weight_count(self) -> int:
        if not isinstance(self.op, Conv):
            return 0
        return self.dst.channels * self.src.channels // self.op.groups * self.op.window.taps

    @property
    def weight_bytes(self) -> int:
        return self.weight_count and self.weight_count * self.conv.weight_bits // 8

    @property
    def pads_weights(self) -> bool:
        """Whether zeros stand among the weights, under inputs that do not count."""
        return self.conv.groups > 1 or self.src.channels % self.block > 0

    @property
    def is_only_bit_serial(self) -> bool:
        """Other algorithms take the source as it is stored, and need a code for zero weights."""
        return bool(self.conv.source_bits and (self.conv.source_low or self.pads_weights))

    @property
    def multiply_adds(self) -> int:
        return self.op.multiply_adds(self)

    @property
    def activation_bytes(self) -> int:
        others = (*self.operands[len(self.sources) - 1 :], self.dst)
        return self.op.source_bytes(self) + sum(layout.nbytes for layout in others)

    def tensors(self) -> str:
        """Its sources' and result's types and shapes, for people to read."""

        def spelled(layout: Layout) -> str:
            space = (
                "" if layout.height == layout.width == 1 else f", {layout.height}, {layout.width}"
            )
            return (
                f"{layout.dtype}[{'n' if self.is_open else layout.batch}, {layout.channels}{space}]"
            )

        *sources, result = map(spelled, (self.src, *self.operands, self.dst))
        return f"{', '.join(sources)} -> {result}"

    @property
    def label(self) -> str:
        kind, size = self.op.names(self)
        return f"{kind}_{'rows' if self.has_open_rows else size}"


@dataclass(frozen=True)
class Choice:
    """An algorithm, by the name that tuning records keep.

    An algorithm that has anything to choose, such as a tile, has a frozen subclass with those
    fields. Tuning records keep their names too.
    """

    algorithm: str

    def __init_subclass__(cls) -> None:
        CHOICES[cls.record_name()] = cls

    @classmethod
    def record_name(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"

    @property
    def title(self) -> str:
        return self.algorithm

    @property
    def family(self) -> Hashable:
        """Equal for choices that differ only in their sizes."""
        return self.algorithm

    @property
    def tile(self) -> Hashable:
        """Equal for choices whose innermost loops are of one size."""
        return None

    def details(self) -> list[str]:
        """Its fields, for people to read."""
        return []

    def __str__(self) -> str:
        return ", ".join([self.title, *self.details()])


CHOICES[Choice.record_name()] = Choice
