"""Which output pixels make up each register tile, and where their windows lie."""

from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import Pixel, nth_pixel
from bitsweep.compiler.ir.kernel import Choice, Kernel, Window
from bitsweep.compiler.ir.layout import Layout


@dataclass(frozen=True)
class Tiles(Choice):
    """A register tile holds `pixels` outputs of `blocks` channel blocks.

    The tiles are cut into `chunks` for the caches and the threads.
    """

    pixels: int = 1
    blocks: int = 1
    chunks: int = 1

    @property
    def tile(self) -> tuple[int, int]:
        return self.pixels, self.blocks

    def details(self) -> list[str]:
        return [f"tile {self.pixels}x{self.blocks}", f"{self.chunks} chunks"]


@dataclass(frozen=True)
class PixelTiles(Tiles):
    """Tiles of an image, which may run over the end of a row if it `wraps`."""

    wraps: bool = False

    def details(self) -> list[str]:
        return [*super().details(), "across rows"] if self.wraps else super().details()


def tile_count(dst: Layout, pixels: int, wraps: bool) -> int:
    if wraps:
        return -(-dst.pixels // pixels)
    return dst.batch * dst.height * -(-dst.width // pixels)


def row_chunks(kernel: Kernel, choice: PixelTiles, rows: V.Index | None) -> tuple[V.Index, V.Index]:
    """How many tiles it has, in how many chunks. More `rows` than usual make more chunks."""
    usual = tile_count(kernel.dst, choice.pixels, choice.wraps)
    if rows is None:
        return usual, choice.chunks
    tiles, per_chunk = (rows + choice.pixels - 1) // choice.pixels, -(-usual // choice.chunks)
    return tiles, V.at_least_one((tiles + per_chunk - 1) // per_chunk)


def tile_pixels(
    dst: Layout, choice: PixelTiles, tile: V.Index, rows: V.Index | None = None
) -> list[Pixel]:
    """A tile that would overhang is moved back, and computes a few pixels again.

    `rows` replaces the batch. There may be fewer than a tile has, so its last row is repeated.
    """
    count = choice.pixels
    if rows is not None:
        return [Pixel(T.Bind(tirx.min(tile * count + i, rows - 1)), 0, 0, 0) for i in range(count)]
    if choice.wraps:
        first = T.Bind(tirx.min(tile * count, dst.pixels - count))
        return [nth_pixel(first + i, dst.batch, dst.height, dst.width) for i in range(count)]
    at = nth_pixel(tile, dst.batch, dst.height, -(-dst.width // count))
    image, y, x = (T.Bind(T.int32(0) + i) for i in (at.image, at.y, at.x * count))
    left = T.Bind(tirx.min(x, dst.width - count)) if dst.width % count else x
    return [Pixel(image, y, left + i) for i in range(count)]


def is_linear(kernel: Kernel) -> bool:
    """Whether consecutive output pixels read evenly spaced sources, even across rows."""
    src = kernel.src
    one_run = src.batch == 1 or src.height * src.width == 1
    return kernel.window == Window() and not src.has_halo and one_run
