"""The end of a detector: the pixels of several images in one list, each with its channels together.

It is known by where its elements go, whether it transposes before it concatenates or after.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, load_block, share
from bitsweep.compiler.backends.algorithm import Ranked
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm, RowChunks
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.patterns import Pattern, as_image
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import MOVES
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of, sizes_of
from bitsweep.compiler.ir.kernel import Kernel, Operator
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.ir.moves import is_image, moved

_DEEPEST = 5


@dataclass(frozen=True)
class Heads(Operator):
    """Its result is planar, with all the values of an image's `parts` as channels."""

    parts: int

    def names(self, kernel: Kernel) -> tuple[str, str]:
        return f"heads_{self.parts}", str(kernel.dst.channels)

    @property
    def sources(self) -> int:
        return self.parts


def _parts(graph: Graph, tensor: Expr) -> list[Expr] | None:
    """What it is put together from, or None if it is computed."""
    value = graph.value(tensor)
    if op_name(value) == "concat":
        return list(graph.value(value.args[0]).fields)
    return [value.args[0]] if op_name(value) in MOVES else None


def _leaves(graph: Graph, tensor: Expr, depth: int = 0) -> list[Expr]:
    """The computed tensors that it is put together from, unless they lie too deep."""
    if depth > _DEEPEST:
        return []
    parts = _parts(graph, tensor) if shape_of(tensor) else None
    by_part = [_leaves(graph, part, depth + 1) for part in parts] if parts else [[tensor]]
    return [leaf for leaves in by_part for leaf in leaves] if all(by_part) else []


def _places(graph: Graph, tensor: Expr, of_leaves: Iterator[np.ndarray]) -> np.ndarray:
    """What it would be, if its leaves had these values."""
    if not (parts := _parts(graph, tensor)):
        return next(of_leaves)
    value, places = graph.value(tensor), [_places(graph, part, of_leaves) for part in parts]
    if op_name(value) == "concat":
        return np.concatenate(places, int(value.attrs.axis))
    return moved(graph, value, places[0])


def _is_heads(graph: Graph, call: Call) -> bool:
    shape = shape_of(call) or ()
    if len(shape) not in (2, 3) or len(images := _leaves(graph, call)) < 2:
        return False
    for image in images:
        is_float = op_name(graph.value(image)) != "dequantize"
        if not (is_float and is_image(graph, image) and sizes_of(image)[0] == shape[0]):
            return False
    wanted = np.arange(prod(shape), dtype=np.int32).reshape(shape[0], -1)
    ends = list(accumulate(prod(sizes_of(image)[1:]) for image in images))
    of_leaves = (
        np.moveaxis(part.reshape(shape[0], *sizes_of(image)[2:], -1), 3, 1)
        for image, part in zip(images, np.split(wanted, ends[:-1], axis=1), strict=True)
    )
    return bool((_places(graph, call, of_leaves).ravel() == wanted.ravel()).all())


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    images, (batch, *sizes) = _leaves(graph, call), sizes_of(call)
    src, *others = (as_image(image, block) for image in images)
    dst = Layout(batch, prod(sizes), 1, 1, block=1, planar=True)
    return KernelCall(Kernel(Heads(len(images)), src, dst, tuple(others)), tuple(images))


class ChannelsLast(CpuAlgorithm[Heads, RowChunks]):
    """Its `chunks` are those of each source."""

    operator = Heads
    choice_type = RowChunks
    patterns = (Pattern(("concat", "permute_dims"), _build, when=_is_heads, sources=_leaves),)

    def choices(self, kernel: Kernel[Heads]) -> Iterator[Ranked[RowChunks]]:
        yield 1, RowChunks(self.name, self.threads)

    def emit(self, writer: Writer, kernel: Kernel[Heads], choice: RowChunks) -> None:
        start = 0
        with V.tasks(choice.chunks, kernel.dst.count) as chunk:
            for source, layout in zip(writer.sources, kernel.sources, strict=True):
                first, last = share(layout.batch * layout.height, chunk, choice.chunks)
                with T.serial(first, last) as row, T.serial(writer.hidden(layout.width)) as x:
                    pixel = Pixel(row // layout.height, row % layout.height, x)
                    within = (pixel.y * layout.width + x) * layout.channels
                    out = V.Part(writer.out, pixel.image * kernel.dst.channels + start + within)
                    _copy_channels(source, layout, pixel, out)
                start += prod(layout.shape[1:])


def _copy_channels(source: tirx.Buffer, layout: Layout, pixel: Pixel, out: V.Part) -> None:
    whole, rest = divmod(layout.channels, layout.block)
    with T.serial(whole) as block:
        V.store(out, block * layout.block, load_block(source, layout, block, pixel))
    if rest:
        last = V.held(load_block(source, layout, whole, pixel))
        V.store(out, whole * layout.block, tirx.Shuffle([last], list(range(rest))))
