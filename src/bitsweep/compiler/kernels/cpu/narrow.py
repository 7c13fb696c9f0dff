"""Unpacks narrow weights, and rounds sources to half precision, as a kernel runs."""

from __future__ import annotations

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu.addressing import share, tile_start
from bitsweep.compiler.kernels.cpu.frame import Frame
from bitsweep.compiler.kernels.cpu.vectors import (
    Index,
    cast,
    element_and_lanes,
    held,
    load,
    splat,
    store,
    tasks,
)
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.compiler.kernels.packing import BUNDLE, FIELDS, Packing
from bitsweep.compiler.kernels.spec import Choice, Half, Kernel

_MOST_PARTS = 64
_FLOAT8_GAIN = 256
"""The exponent's bias is 7 in e4m3 and 15 in float16."""


def nearest_bfloat(value: Expr) -> Expr:
    """Of a value that is held, as a float32. Rounds half to even."""
    lanes = element_and_lanes(value)[1]

    def of(number: int) -> Expr:
        return splat(number, "uint32", lanes)

    bits = _as("uint32", value, lanes)
    nearest = bits + of(0x7FFF) + (bits >> of(16) & of(1))
    quiet = tirx.Select(tirx.isnan(value), of(0x7FC00000), nearest)
    return _as("float32", quiet & of(0xFFFF0000), lanes)


def _as(element: str, value: Expr, lanes: int) -> Expr:
    return tirx.reinterpret(f"{element}x{lanes}" if lanes > 1 else element, value)


def rounded(value: Expr, half: Half | None) -> Expr:
    """The float32 value that a cast to `half` and back gives."""
    lanes = element_and_lanes(value)[1]
    if half == "bfloat16":
        return nearest_bfloat(held(value))
    return cast("float32", held(cast(half, value, lanes)), lanes) if half else value


def rounded_source(frame: Frame, kernel: Kernel, choice: Choice, as_bits: bool = False) -> Buffer:
    """The source, or a rounded copy of it: in float32, or `as_bits` of bfloat16."""
    src, half = kernel.src, kernel.conv.rounding
    if not half:
        return frame.source
    element, used = "uint16" if as_bits else "float32", src.batch * src.blocks * src.block_stride
    copy = T.alloc_buffer((src.count,), element)
    # Each thread copies the rows that it goes on to read.
    planes = src.blocks if src.batch == 1 and choice.chunks > 1 else 1
    size = used // planes
    lanes = block_size() if size >= block_size() else 1
    vectors = -(-size // lanes)
    parts = min(vectors, _MOST_PARTS)
    with tasks(parts, used) as part:
        first, last = share(vectors, part, parts)
        with T.serial(planes) as plane, T.serial(first, last + frame.hidden(0)) as vector:
            at = plane * size + tile_start(vector, lanes, size)
            value = rounded(load(frame.source, at, lanes), half)
            if as_bits:
                value = cast(
                    element, _as("uint32", value, lanes) >> splat(16, "uint32", lanes), lanes
                )
            store(copy, at, value, lanes)
    for spare in range(used, src.count):
        store(copy, spare, splat(0, element, 1), 1)
    return copy


def unpacked(frame: Frame, packing: Packing, element: str, first: Index, count: int = 1) -> Buffer:
    """`count` panels, in a buffer of the task's own."""
    lanes, columns, storage = packing.lanes, packing.columns, packing.storage
    buffer = T.alloc_buffer((count * packing.size,), element)
    bundles = frame.hidden(packing.bundles)
    with T.serial(count) as panel, T.serial(bundles) as bundle, T.serial(columns) as column:
        index = ((first + panel) * packing.bundles + bundle) * columns + column
        source = frame.constants["weights"], T.Bind(index * storage.bits * lanes)
        if storage.format == "integer":
            row = (first + panel) * packing.table_rows + packing.table_row(bundle * BUNDLE)
            entry = row * packing.table_width + column // packing.repeats * lanes
            values = _integers(
                frame, packing, element, codes_in(*source, storage.bits, lanes), entry
            )
        else:
            values = [_float(*source, storage.format, row, lanes) for row in range(BUNDLE)]
        start = panel * packing.size + (bundle * BUNDLE * columns + column) * lanes
        for row, value in enumerate(values):
            store(buffer, start + row * columns * lanes, value, lanes)
    return buffer


def codes_in(
    stored: Buffer, start: Index, bits: int, lanes: int, dtype: str = "uint8"
) -> list[Expr]:
    """The rows of one bundle."""
    vectors = [
        held(cast(dtype, load(stored, start + i * lanes, lanes), lanes)) for i in range(bits)
    ]

    def code(row: int) -> Expr:
        parts, lowest = [], 0
        for field in FIELDS[bits]:
            vector, shift = divmod(row * field, 8)
            part = vectors[lowest + vector] >> splat(shift, dtype, lanes)
            part = part & splat(2**field - 1, dtype, lanes)
            parts.append(part << splat(lowest, dtype, lanes))
            lowest += field
        return sum(parts[1:], parts[0])

    return [code(row) for row in range(BUNDLE)]


def _integers(
    frame: Frame, packing: Packing, element: str, codes: list[Expr], entry: Index
) -> list[Expr]:
    lanes, storage = packing.lanes, packing.storage

    def from_table(name: str) -> Expr:
        return held(cast(element, load(frame.constants[name], entry, lanes), lanes))

    is_shared = storage.offset is not None
    offset = splat(storage.offset or 0, element, lanes) if is_shared else from_table("offsets")
    step = splat(storage.step, element, lanes)
    values = [cast(element, code, lanes) * step + offset for code in codes]
    if not storage.group:
        return values
    scale = from_table("scales")
    return [value * scale for value in values]


def _float(stored: Buffer, start: Index, kind: str, row: int, lanes: int) -> Expr:
    if kind == "float8":
        byte = held(cast("uint16", load(stored, start + row * lanes, lanes), lanes))
        sign, size = (byte & splat(mask, "uint16", lanes) for mask in (0x80, 0x7F))
        bits = sign << splat(8, "uint16", lanes) | size << splat(7, "uint16", lanes)
        small = cast("float32", _as("float16", bits, lanes), lanes)
        return small * splat(_FLOAT8_GAIN, "float32", lanes)
    pairs = load(stored, start + 2 * row * lanes, 2 * lanes)
    if kind == "float16":
        return cast("float32", _as("float16", pairs, lanes), lanes)
    bits = cast("uint32", _as("uint16", pairs, lanes), lanes)
    return _as("float32", bits << splat(16, "uint32", lanes), lanes)
