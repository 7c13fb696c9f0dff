"""Split, channel shuffle and pixel shuffle, with any concatenation before them, in one pass.

They are known by where their elements go, whichever reshapes and transposes spell them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Call, Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, load_block
from bitsweep.compiler.backends.algorithm import Constants, KernelData
from bitsweep.compiler.backends.cpu.algorithm import RowAlgorithm, RowChunks
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.backends.patterns import Pattern, as_image
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import RESHAPES, conversion
from bitsweep.compiler.ir.epilogue import Step, followed_by
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of, sizes_of
from bitsweep.compiler.ir.kernel import Concat, Kernel, Operator
from bitsweep.compiler.ir.layout import USUAL_BLOCK
from bitsweep.compiler.ir.moves import is_image, is_move, moved

_MOST_SHUFFLES = 64
"""Each is a loop in the code."""


@dataclass(frozen=True)
class Pick(Operator):
    """`channels` count through all `parts` sources, as [row phase][column phase][channel].

    A result that is larger than its sources has a phase for each of its pixels in one of theirs.
    """

    parts: int
    channels: tuple[int, ...]

    def names(self, kernel: Kernel) -> tuple[str, str]:
        dst, given = kernel.dst, sum(source.channels for source in kernel.sources)
        return f"pick_{dst.channels}of{given}", f"{dst.height}x{dst.width}"

    @property
    def sources(self) -> int:
        return self.parts

    @property
    def only_picks(self) -> bool:
        return True

    def source_bytes(self, kernel: Kernel) -> int:
        return kernel.dst.pixels * kernel.dst.channels * np.dtype(kernel.src.dtype).itemsize

    def origins(self, kernel: Kernel) -> Sequence[int] | None:
        owners = _owners([source.channels for source in kernel.sources])[list(self.channels)]
        first, *others = owners.reshape(-1, kernel.dst.channels).tolist()
        return first if all(phase == first for phase in others) else None


def _owners(widths: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(widths)), widths)


class _Shuffle(NamedTuple):
    """Loads a block from each of `sources`, and takes these `lanes` of them all."""

    sources: tuple[int, ...]
    lanes: tuple[int, ...]


@cache
def _shuffles(kernel: Kernel[Pick]) -> tuple[list[_Shuffle], np.ndarray]:
    """The different ones, and for each phase and block: which it is, then the blocks to load."""
    size, dst = kernel.block, kernel.dst
    places = [(n, c) for n, source in enumerate(kernel.sources) for c in range(source.channels)]
    channels = np.reshape(kernel.op.channels, (-1, dst.channels))
    found: dict[_Shuffle, int] = {}
    rows = []
    for block in np.pad(channels, ((0, 0), (0, -dst.channels % size)), "edge").reshape(-1, size):
        wanted = [places[channel] for channel in block]
        loads = list(dict.fromkeys((source, c // size) for source, c in wanted))
        lanes = tuple(loads.index((source, c // size)) * size + c % size for source, c in wanted)
        sources, blocks = zip(*loads, strict=True)
        number = found.setdefault(_Shuffle(sources, lanes), len(found))
        rows.append([number, *blocks, *[0] * (size - len(blocks))])
    return list(found), np.array(rows, np.int32)


def _rounding(graph: Graph, tensor: Expr) -> tuple[Expr, tuple[Step, ...]] | None:
    """What a quantize and a dequantize are applied to, and the same as steps."""
    read = conversion(graph, tensor, "dequantize")
    if not (read and (write := conversion(graph, read.source, "quantize"))):
        return None
    rounds = Step.of(
        "quantize" if write.dtype == "uint8" else "quantize16", write.scale, write.zero
    )
    return write.source, (rounds, Step.of("affine", read.scale, -read.zero * read.scale))


def _joining(graph: Graph, tensor: Expr) -> KernelCall | None:
    call = KernelCall.match(graph.value(tensor))
    return call if call and isinstance(call.kernel.op, Concat | Pick) else None


def traced_moves(graph: Graph, tensor: Expr) -> tuple[Expr, list[Call], list[Step]]:
    """Where the moves begin, the moves, and the roundings between them, which can come after."""
    moves, steps = list[Call](), list[Step]()
    while True:
        before, rounds = _rounding(graph, tensor) or (tensor, ())
        if is_move(graph, move := graph.value(before)):
            tensor, moves, steps = move.args[0], [move, *moves], [*rounds, *steps]
        elif _joining(graph, before):
            return before, moves, [*rounds, *steps]
        else:
            return tensor, moves, steps


def _channels(graph: Graph, shape: list[int], moves: Sequence[Call]) -> np.ndarray | None:
    """The source's channel for each [row phase][column phase][channel], if that is all they do."""
    batch, _, height, width = shape
    images, channels, rows, columns = sizes_of(moves[-1])
    if images != batch or rows % height or columns % width or height * width == 1:
        return None
    places = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    starts = places[:, :1, :, None, :, None]
    for move in moves:
        places = moved(graph, move, places)
    shifts = places.reshape(batch, channels, height, -1, width, columns // width) - starts
    picked = shifts[:1, :, :1, :, :1] // (height * width)
    if (shifts != picked * height * width).any() or picked.max() >= shape[1]:
        return None
    return picked[0, :, 0, :, 0].transpose(1, 2, 0)


def _pick(graph: Graph, call: Call, block: int = USUAL_BLOCK) -> KernelCall | None:
    if len(shape_of(call) or ()) != 4 or not is_move(graph, call):
        return None
    tensor, moves, roundings = traced_moves(graph, call)
    if not is_image(graph, tensor) or all(op_name(move) in RESHAPES for move in moves):
        return None
    if (channels := _channels(graph, sizes_of(tensor), moves)) is None:
        return None
    parts, steps = (tensor,), tuple[Step, ...]()
    if (inner := _joining(graph, tensor)) and inner.kernel.src.pixels == inner.kernel.dst.pixels:
        parts, steps = inner.inputs, inner.steps
        if isinstance(inner.kernel.op, Pick):
            channels = np.array(inner.kernel.op.channels)[channels]
    for step in roundings:
        steps = followed_by(steps, step)
    owners = _owners([sizes_of(part)[1] for part in parts])
    used = np.unique(owners[channels])
    channels = (np.cumsum(np.isin(owners, used)) - 1)[channels]
    parts = tuple(parts[index] for index in used)
    src, *others = (as_image(part, block) for part in parts)
    op = Pick(len(parts), tuple(channels.ravel().tolist()))
    kernel = Kernel(op, src, as_image(call, block), tuple(others))
    is_short = len(_shuffles(kernel)[0]) <= _MOST_SHUFFLES
    return KernelCall(kernel, parts, None, steps) if is_short else None


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    built = _pick(graph, call, block)
    assert built
    return built


_PATTERN = Pattern(
    ("reshape", "strided_slice", "take"), _build, when=lambda graph, call: bool(_pick(graph, call))
)


class Picking(RowAlgorithm[Pick]):
    operator = Pick
    patterns = (_PATTERN,)

    def constants(self, kernel: Kernel[Pick], choice: RowChunks, data: KernelData) -> Constants:
        return {"shuffles": _shuffles(kernel)[1].ravel()}

    def emit(self, writer: Writer, kernel: Kernel[Pick], choice: RowChunks) -> None:
        src, dst, lanes, table = kernel.src, kernel.dst, kernel.block, writer.constants["shuffles"]
        down, across = dst.height // src.height, dst.width // src.width
        dtype = src.dtype if len({source.dtype for source in kernel.sources}) == 1 else "float32"

        def load(source: int, block: V.Index, pixel: Pixel) -> Expr:
            value = load_block(writer.sources[source], kernel.sources[source], block, pixel)
            return V.held(V.cast(dtype, value))

        with writer.row_tasks(choice.chunks, dst.count) as task:
            row = T.alloc_buffer((dst.width * lanes,), dtype)
            with task.rows() as (image, y):
                with T.serial(across) as phase:
                    entry = T.Bind(
                        (((y % down) * across + phase) * dst.blocks + task.block) * (lanes + 1)
                    )
                    for number, (sources, order) in enumerate(_shuffles(kernel)[0]):
                        with V.when(table[entry] == number):
                            blocks = [T.Bind(table[entry + 1 + n]) for n in range(len(sources))]
                            with T.serial(writer.hidden(src.width)) as x:
                                pixel = Pixel(image, y // down, x)
                                loaded = [
                                    load(*place, pixel)
                                    for place in zip(sources, blocks, strict=True)
                                ]
                                V.store(
                                    row, (x * across + phase) * lanes, tirx.Shuffle(loaded, order)
                                )
                writer.write_row(task, image, y, lambda x: V.load(row, x * lanes, lanes))
