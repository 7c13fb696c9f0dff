"""What a kernel computes, and the choices that decide how."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

from bitsweep.compiler.kernels.layout import NO_MARGINS, Layout, Margins, block_size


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

    An integer is `offset` + `step` * code. Without an offset, each output channel, or each `group`
    of its inputs, has its own. Each group has a scale too, of the type `scales`.
    """

    format: Literal["integer", "float8", Half]
    bits: int
    step: int = 1
    offset: int | None = None
    group: int = 0
    scales: Literal["float16", "float32"] = "float16"


@dataclass(frozen=True)
class Conv:
    """A convolution. A dense layer is one over 1x1 images, with its rows as the batch.

    Two facts about integer weights unlock faster arithmetic: `pairs_fit`, that no neighbouring
    pair of products can overflow 16 bits, and `sum_bits`, the signed width that holds every sum.
    A source of 16 bits has sums of 64. A kernel is bit-serial if it has `source_bits`, which hold
    each stored value less `source_low`. A float source is first rounded to `rounding`.
    With `fixed_point`, it requantizes in integers where its epilogue allows.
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
class Pool:
    """Pooling. A 1x1 window leaves only the epilogue, which makes an elementwise kernel."""

    window: Window
    reduction: Literal["max", "mean"]
    counts_padding: bool = False


ELEMENTWISE = Pool(Window(), "max")


@dataclass(frozen=True)
class Concat:
    """Joins the channels of `parts` sources."""

    parts: int
    window: ClassVar[Window] = Window()


@dataclass(frozen=True)
class Normalize:
    """Over the channels of each pixel."""

    function: Literal["softmax", "layer_norm"]
    epsilon: float = 0.0
    window: ClassVar[Window] = Window()


@dataclass(frozen=True)
class View:
    """Where the elements of a batch of matrices lie in a stored tensor."""

    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Product:
    """Multiplies matrices from two sources. The result's columns are the channels.

    `shape` is the batch's axes and then the rows. The result is stored with these in `order`.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    inner: int
    left: View
    right: View
    window: ClassVar[Window] = Window()

    @property
    def row_strides(self) -> tuple[int, ...]:
        later = (self.order[self.order.index(axis) + 1 :] for axis in range(len(self.shape)))
        return tuple(prod(self.shape[axis] for axis in axes) for axes in later)


@dataclass(frozen=True)
class Kernel:
    """Everything about a kernel but its numbers.

    `operands` are its further sources, and then the epilogue's tensors. One of those with a
    single pixel in each image is used at every pixel.
    """

    op: Conv | Pool | Concat | Normalize | Product
    src: Layout
    dst: Layout
    operands: tuple[Layout, ...] = ()

    @property
    def sources(self) -> tuple[Layout, ...]:
        count = self.op.parts if isinstance(self.op, Concat) else 1 + isinstance(self.op, Product)
        return (self.src, *self.operands)[:count]

    @property
    def is_integer(self) -> bool:
        return self.src.dtype != "float32"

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
        return self.conv.groups > 1 or self.src.channels % block_size() > 0

    @property
    def multiply_adds(self) -> int:
        if isinstance(self.op, Product):
            return self.op.inner * self.dst.channels * self.dst.pixels
        return self.weight_count * self.dst.pixels

    @property
    def source_bytes(self) -> int:
        """Less what a stride skips, or what lies outside a product's views."""
        op, window = self.op, self.op.window
        if isinstance(op, Product):
            *batch, rows = op.shape
            return 4 * prod(batch) * op.inner * (rows + self.dst.channels)
        skipped = prod(-(-s // k) for s, k in zip(window.stride, window.size, strict=True))
        return sum(source.nbytes for source in self.sources) // skipped

    @property
    def activation_bytes(self) -> int:
        others = (*self.operands[len(self.sources) - 1 :], self.dst)
        return self.source_bytes + sum(layout.nbytes for layout in others)

    def tensors(self, batch: str = "") -> str:
        """Its sources' and result's types and shapes, for people to read."""

        def spelled(layout: Layout) -> str:
            space = (
                "" if layout.height == layout.width == 1 else f", {layout.height}, {layout.width}"
            )
            return f"{layout.dtype}[{batch or layout.batch}, {layout.channels}{space}]"

        *sources, result = map(spelled, (self.src, *self.operands, self.dst))
        return f"{', '.join(sources)} -> {result}"

    @property
    def matrix_product(self) -> tuple[int, int, int, int] | None:
        """The batch, M, N and K of a product or a dense layer."""
        if isinstance(self.op, Product):
            return prod(self.op.shape[:-1]), self.op.shape[-1], self.dst.channels, self.op.inner
        is_dense = self.label.startswith("dense")
        return (1, self.dst.pixels, self.dst.channels, self.src.channels) if is_dense else None

    @property
    def label(self) -> str:
        """A readable identifier, such as conv3x3s2_64to128_28x28."""
        window, src, dst = self.op.window, self.src, self.dst
        if isinstance(self.op, Concat):
            return f"concat_{self.op.parts}into{dst.channels}_{dst.height}x{dst.width}"
        if isinstance(self.op, Normalize):
            return f"{self.op.function}_{dst.channels}_{dst.pixels}"
        if isinstance(self.op, Product):
            return f"matmul_{self.op.inner}to{dst.channels}_{dst.pixels}"
        if isinstance(self.op, Pool):
            kind = "elementwise" if window == Window() else f"{self.op.reduction}pool"
        elif window == Window() and src.height == src.width == 1:
            kind = "dense"
        else:
            kind = "depthwise" if self.is_depthwise else "conv"
        if kind in ("dense", "elementwise"):
            return f"{kind}_{src.channels}to{dst.channels}_{dst.pixels}"
        shape = f"{window.size[0]}x{window.size[1]}s{window.stride[0]}"
        return f"{kind}{shape}_{src.channels}to{dst.channels}_{dst.height}x{dst.width}"


Algorithm = Literal[
    "direct",
    "winograd",
    "depthwise",
    "bit-serial",
    "window",
    "concat",
    "normalize",
    "product",
    "one-row",
    "tiled",
]


@dataclass(frozen=True)
class Choice:
    """An algorithm and its tiling.

    A register tile holds `pixels` outputs (Winograd: patches) of `blocks` channel blocks, and may
    run over the end of a row if `wraps`. The pixels are cut into `chunks` for the caches and the
    threads, and the output channels into `parts`. A direct kernel takes the channels panel by
    panel, or tile by tile if `panels_inside`; `fetches_source` prefetches its next input block.
    Winograd makes `patch` x `patch` outputs at a time, and stores transformed weights unless
    `late_weights`; late ones may be transformed `in_registers`, again for each tile.
    """

    algorithm: Algorithm
    pixels: int = 1
    blocks: int = 1
    chunks: int = 1
    wraps: bool = False
    patch: int = 0
    parts: int = 1
    late_weights: bool = False
    fetches_source: bool = False
    panels_inside: bool = False
    in_registers: bool = False

    def __str__(self) -> str:
        has_tile = self.algorithm not in ("window", "concat", "normalize")
        if self.algorithm == "tiled":
            return (
                f"shared-memory tiles of {self.pixels * self.chunks} pixels by {self.blocks} "
                f"blocks, {self.pixels} pixels a thread"
            )
        words = {
            f"Winograd F({self.patch},3)" if self.patch else self.algorithm: True,
            f"tile {self.pixels}x{self.blocks}": has_tile,
            f"{self.chunks} chunks": True,
            f"{self.parts} parts": self.parts > 1,
            "across rows": self.wraps,
            "source prefetched": self.fetches_source,
            "panels inside": self.panels_inside,
            "weights transformed on the fly": self.late_weights,
            "in registers": self.in_registers,
        }
        return ", ".join(word for word, applies in words.items() if applies)
