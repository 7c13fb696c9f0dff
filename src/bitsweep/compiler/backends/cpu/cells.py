"""A convolution's source as a matrix unit reads it: in cells, one for each row of a tile.

A cell holds neighbouring channels of one pixel. The pixels of all images, with their padding, are
counted through as `positions`, so that a tile is neighbouring cells and a tap is an offset. What is
computed at the padding's positions is not used. A stride splits the pixels into `phases`, in each
of which the window moves by one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, offset
from bitsweep.compiler.ir.kernel import Conv, Kernel, Window

PIECE = 16
"""Channels that are read together."""
Reader = Callable[[V.Index, int], Expr]
"""From an offset in the source and a count, to a piece that ends in zeros after so many."""


@dataclass(frozen=True)
class Axis:
    """The window along the rows or the columns. The source's `size` is without its padding."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def phases(self) -> int:
        return min(self.stride, (self.taps - 1) * self.dilation + 1)

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation // self.stride

    @property
    def pitch(self) -> int:
        """The padding after one line serves as that before the next."""
        shared = min(self.before, self.after, self.reach) if self.stride == 1 else 0
        return self.outputs + self.reach - shared

    def source(self, index: V.Index, phase: V.Index) -> V.Index:
        """No output that is used reads past the padding, so any pixel will do there."""
        at = index * self.stride + phase - self.before
        return tirx.min(at, self.size + self.after - 1) if self.reach else at

    def tap(self, number: V.Index) -> tuple[V.Index, V.Index]:
        """Its phase, and how far on it lies there."""
        distance = number * self.dilation
        return distance % self.stride, distance // self.stride


@dataclass(frozen=True)
class Cells:
    """Each holds `inputs` channels. A band of them is [cell][phase][position][channel]."""

    kernel: Kernel[Conv]
    inputs: int

    @property
    def _is_narrow(self) -> bool:
        """With so few channels, a cell holds all the pixels under a row of the window."""
        return self.kernel.src.block != self.kernel.block

    @cached_property
    def as_read(self) -> Kernel[Conv]:
        """The same convolution, of a source whose blocks are the cells."""
        kernel, window = self.kernel, self.kernel.window
        src = replace(kernel.src, block=self.inputs)
        if self._is_narrow:
            src = replace(src, channels=src.channels * window.size[1])
            window = replace(window, size=(window.size[0], 1))
        return replace(kernel, src=src, op=replace(kernel.op, window=window))

    def weights_as_read(self, weights: np.ndarray) -> np.ndarray:
        if not self._is_narrow:
            return weights
        return weights.transpose(0, 3, 1, 2).reshape(len(weights), -1, weights.shape[2], 1)

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        src, dst, window = self.kernel.src, self.kernel.dst, self.as_read.window
        sizes = src.shape[2:], dst.shape[2:], window.size, window.stride, window.dilation
        down, across = map(Axis, *sizes, window.padding[:2], window.padding[2:])
        return down, across

    @property
    def count(self) -> int:
        """Of one pixel."""
        return self.as_read.src.blocks

    @property
    def phases(self) -> int:
        return self.axes[0].phases * self.axes[1].phases

    @property
    def reach(self) -> int:
        """How many positions a window spans beyond its first."""
        down, across = self.axes
        return down.reach * across.pitch + across.reach

    @property
    def has_gaps(self) -> bool:
        """Whether some positions are no outputs."""
        return any(axis.pitch > axis.outputs for axis in self.axes)

    def positions(self, images: V.Index) -> V.Index:
        """Up to the last that is an output."""
        down, across = self.axes
        return ((images - 1) * down.pitch + down.outputs - 1) * across.pitch + across.outputs

    def tap(self, ky: V.Index, kx: V.Index, length: int) -> V.Index:
        """How many cells on it lies, in a band of this `length`."""
        down, across = self.axes
        (phase_y, y), (phase_x, x) = down.tap(ky), across.tap(kx)
        return (phase_y * across.phases + phase_x) * length + y * across.pitch + x

    def outputs_before(self, position: V.Index) -> V.Index:
        if not self.has_gaps:
            return position
        (down, across), at = self.axes, self._at(position)
        plane = down.outputs * across.outputs
        within = at.y * across.outputs + tirx.min(at.x, across.outputs)
        return at.image * plane + tirx.min(within, plane)

    def output(self, number: V.Index) -> tuple[Pixel, V.Index]:
        """Its pixel and its position."""
        (down, across), dst = self.axes, self.kernel.dst
        pixel = _nth(number, dst.height, dst.width, dst.batch > 1)
        if not self.has_gaps:
            return pixel, number
        return pixel, (pixel.image * down.pitch + pixel.y) * across.pitch + pixel.x

    def _at(self, position: V.Index) -> Pixel:
        down, across = self.axes
        return _nth(position, down.pitch, across.pitch, self.kernel.dst.batch > 1 or self.reach > 0)

    def _source_offset(self, position: V.Index, phase: V.Index) -> V.Index:
        (down, across), src, pixel = self.axes, self.kernel.src, self._at(position)
        if self.kernel.window != Window():
            y = down.source(pixel.y, phase // across.phases)
            x = across.source(pixel.x, phase % across.phases)
            # The last image's lower padding is the upper one of an image that is not there.
            pixel = Pixel(tirx.min(pixel.image, src.batch - 1), y, x)
        return offset(src, 0, pixel)

    def pack(self, band: Buffer, length: int, first: V.Index, count: V.Index, read: Reader) -> None:
        """Fills `count` positions of a band of this `length`, from the `first` on."""
        src, channels = self.kernel.src, self.as_read.src.channels
        is_contiguous = self._is_narrow or src.block_stride == src.block
        whole, tail = divmod(channels, self.inputs)

        def copy(start: V.Index, cell: V.Index, place: V.Index, used: int) -> None:
            pieces = []
            for lane in range(0, self.inputs, PIECE):
                at = cell * self.inputs + lane
                if not is_contiguous:
                    block = cell * (self.inputs // src.block) + lane // src.block
                    at = block * src.block_stride + lane % src.block
                pieces.append(read(start + at, min(max(used - lane, 0), PIECE)))
            V.store(band, (cell * self.phases * length + place) * self.inputs, V.join(pieces))

        def all_cells(copy_cell: Callable[[V.Index, int], None]) -> None:
            if whole:
                with T.serial(whole) as cell:
                    copy_cell(cell, self.inputs)
            if tail:
                copy_cell(whole, tail)

        with T.serial(self.phases) as phase:
            if is_contiguous or self.count == 1:
                with T.serial(count) as i:
                    start = T.Bind(self._source_offset(first + i, phase))
                    all_cells(lambda cell, used: copy(start, cell, phase * length + i, used))
                return
            # A few planes at a time are streams that the hardware foresees.
            starts = T.alloc_buffer((length,), "int32")
            with T.serial(count) as i:
                V.store(starts, i, self._source_offset(first + i, phase))

            def copy_plane(cell: V.Index, used: int) -> None:
                with T.serial(count) as i:
                    copy(T.Bind(starts[i]), cell, phase * length + i, used)

            all_cells(copy_plane)


def _nth(index: V.Index, height: int, width: int, may_pass_image: bool) -> Pixel:
    """As `nth_pixel`, for an index whose sign TVM does not know, and would test."""
    plane = height * width
    if plane == 1:
        return Pixel(index, 0, 0, 0)
    image, flat = 0, index
    if may_pass_image:
        image, flat = tirx.truncdiv(index, plane), tirx.truncmod(index, plane)
    return Pixel(image, tirx.truncdiv(flat, width), tirx.truncmod(flat, width), flat)
