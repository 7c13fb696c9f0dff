"""Attention in tiles of a few queries, whose scores never leave the cache.

The keys and values are first copied to a key-value cache, or to scratch memory of the same form.
There a head's values are [position][channel] and its keys [block][channel][position], so that one
vector holds a channel of neighbouring positions. The queries of all the heads that share keys are
tiled together.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from math import gcd, prod
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import flat
from bitsweep.compiler.backends.algorithm import (
    Algorithm,
    Multiplier,
    Ranked,
    Signature,
)
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.activations import LOG2_E, ActivationFunctions
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import floats
from bitsweep.compiler.backends.cpu.microkernels.interface import Offsets, Run
from bitsweep.compiler.backends.cpu.microkernels.vector import by_lanes
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.kernel import Choice
from bitsweep.compiler.ir.plain import PlainKernel

_BLOCK = 16
_CACHE_AXES = 5
_MOST_ROWS = 12


@dataclass(frozen=True)
class QueryTiles(Choice):
    """A tile has at most so many `queries`, counted over all the heads that share keys."""

    queries: int

    def details(self) -> list[str]:
        return [f"up to {self.queries} queries"]


class TiledAttention(Algorithm[InstructionSet, PlainKernel[Attention], QueryTiles]):
    operator = Attention
    choice_type = QueryTiles

    def multiplier(self, kernel: PlainKernel[Attention]) -> Multiplier:
        return floats(self.machine)

    def choices(self, kernel: PlainKernel[Attention]) -> Iterator[Ranked[QueryTiles]]:
        """The tallest tile that fits the registers reads the keys least often."""
        op, isa = kernel.op, self.machine
        most = min((isa.registers - 4) // max(_BLOCK // isa.lanes, 2), _MOST_ROWS)
        batch, tokens, _ = kernel.forms[0]
        rows = tokens * op.heads // op.key_heads
        tallest = most if tokens < 0 else min(most, rows)
        for queries in (most, *range(most // 2, tallest)):
            tasks = batch * op.key_heads * _blocks(rows, queries)
            idling = costs.idling(tasks, self.threads) if min(batch, tokens) > 0 else 1
            yield idling / queries, QueryTiles(self.name, queries)

    def function(
        self, signature: Signature[PlainKernel[Attention]], choice: QueryTiles
    ) -> tirx.PrimFunc:
        kernel, op = signature.kernel, signature.kernel.op
        dynamic = {size: tirx.Var("size", "int64") for size in chain(*kernel.forms) if size < 0}
        shapes = [[dynamic.get(size, size) for size in form] for form in kernel.forms]
        with V.prim_func() as builder:
            tensors = [T.arg("tensor", T.Buffer(shape, "float32")) for shape in shapes]
            cached = []
            if kernel.state:
                cached = [
                    T.arg("positions", T.Buffer(shapes[0][:2], "int64")),
                    T.arg("sequences", T.Buffer(shapes[0][:1], "int64")),
                    T.arg("layer", T.Buffer((1,), "int32")),
                    T.arg("cache", T.Buffer(list(map(T.int64, kernel.state)), "float32")),
                ]
            out = T.arg("mixed", T.Buffer((*shapes[0][:2], op.heads * op.value_size), "float32"))
            with V.body():
                _Writer(op, self.machine, tensors, cached, out).write(choice.queries)
        return builder.get()


def _narrow(size: Expr | int) -> V.Index:
    return int(size) if isinstance(size, int | tirx.IntImm) else tirx.Cast("int32", size)


def _flat(buffer: Buffer) -> Buffer:
    return flat(buffer, buffer.shape, str(buffer.dtype))


def _blocks(count: V.Index, size: int = _BLOCK) -> V.Index:
    return (count + size - 1) // size


@contextmanager
def _span(first: V.Index, end: V.Index) -> Iterator[Expr]:
    """A loop that is empty unless `end` is the larger."""
    with T.serial(tirx.max(end - first, 0)) as step:
        yield first + step


class _KeyHead(NamedTuple):
    """One of an `image`, whose new tokens start at position `first`. Its `keys` are in `cache`."""

    image: V.Index
    number: V.Index
    first: V.Index
    cache: Buffer
    keys: V.Index


class _Writer:
    def __init__(
        self,
        op: Attention,
        isa: InstructionSet,
        tensors: list[Buffer],
        cached: list[Buffer],
        out: Buffer,
    ) -> None:
        self._op, self._isa, self._out = op, isa, _flat(out)
        self._shapes = [list(map(_narrow, tensor.shape)) for tensor in tensors]
        self._tensors = list(map(_flat, tensors))
        (self._batch, self._queries, _), self._new = self._shapes[0], self._shapes[1][1]
        self._cached = cached
        self._capacity: V.Index
        if cached:
            *_, heads, self._capacity, size = map(int, cached[-1].shape)
            self._head = self._capacity * size
            self._values = heads * self._head
        else:
            self._capacity = _blocks(self._new) * _BLOCK
            self._head = self._capacity * max(op.size, op.value_size)
            self._values = self._batch * op.key_heads * self._head
            self._scratch = V.scratch(2 * self._values, "float32")

    def write(self, most: int) -> None:
        op = self._op
        with V.tasks(self._batch * op.key_heads, V.WORTH_THREADS) as task:
            head = self._key_head(task)
            with T.serial(self._new) as token:
                self._remember(head, token)
        group = op.heads // op.key_heads
        if isinstance(self._queries, int) or group >= most:
            return self._attend(min(most, self._queries * group) if group < most else most)
        with T.If(self._queries == 1):
            with T.Then():
                self._attend(group)
            with T.Else():
                self._attend(most)

    def _vectors(
        self, source: int, image: V.Index, token: V.Index, head: V.Index
    ) -> Iterator[tuple[V.Index, Expr]]:
        """Inside a loop, one head's channels and their values, rotated where they have to be."""
        op, tensor, (_, tokens, pitch) = self._op, self._tensors[source], self._shapes[source]
        size = op.value_size if source == 2 else op.size
        start = T.Bind(
            T.int32(0) + (image * tokens + token) * pitch + op.columns[source] + head * size
        )
        rotates = op.rotates and source < 2
        count = size // 2 if rotates else size
        lanes = gcd(count, self._isa.lanes)
        angles = (image * tokens + token if self._cached else token) * size
        with T.serial(count // lanes) as step:
            at = step * lanes
            low = V.held(V.load(tensor, start + at, lanes))
            if not rotates:
                yield at, low
                return
            high = V.held(V.load(tensor, start + count + at, lanes))
            for channel, x, other in ((at, low, V.like(high, -1) * high), (at + count, high, low)):
                cos, sin = (V.load(table, angles + channel, lanes) for table in self._tensors[-2:])
                yield channel, V.held(x * cos + other * sin)

    def _key_head(self, index: V.Index) -> _KeyHead:
        """`index` counts through those of the whole batch."""
        image, number = T.Bind(index // self._op.key_heads), index % self._op.key_heads
        if not self._cached:
            return _KeyHead(image, number, 0, self._scratch, T.Bind(index * self._head))
        positions, sequences, layer, whole = self._cached
        # Offsets have 32 bits, which reach across one sequence's cache but not across all.
        count = prod(map(int, whole.shape[-_CACHE_AXES:]))
        start = T.Bind(tirx.address_of(_flat(whole)[sequences[image] * T.int64(count)]))
        cache = T.decl_buffer((count,), "float32", data=start)
        first = T.Bind(tirx.Cast("int32", positions[image, 0]))
        keys = T.Bind(layer[0] * 2 * self._values + number * self._head)
        return _KeyHead(image, number, first, cache, keys)

    def _remember(self, head: _KeyHead, token: V.Index) -> None:
        op, position = self._op, T.Bind(head.first + token)
        column = T.Bind(head.keys + position // _BLOCK * op.size * _BLOCK + position % _BLOCK)
        for channel, value in self._vectors(1, head.image, token, head.number):
            for lane in range(lanes := V.lanes_of(value)):
                scalar = tirx.Shuffle([value], [lane]) if lanes > 1 else value
                V.store(head.cache, column + (channel + lane) * _BLOCK, scalar)
        row = head.keys + self._values + position * op.value_size
        for channel, value in self._vectors(2, head.image, token, head.number):
            V.store(head.cache, row + channel, value)

    def _seen(self, head: _KeyHead, token: V.Index) -> tuple[V.Index, V.Index]:
        """The first key that a query sees, and the one after the last."""
        if not self._op.is_causal:
            return 0, self._new
        end = head.first + token + 1
        return tirx.max(end - self._op.window, 0) if self._op.window else 0, end

    def _attend(self, count: int) -> None:
        op, group = self._op, self._op.heads // self._op.key_heads
        total = self._queries * group
        tiles = (
            _blocks(total, count)
            if isinstance(total, int)
            else V.at_least_one(_blocks(total, count))
        )
        with V.tasks(self._batch * op.key_heads * tiles, V.WORTH_THREADS) as task:
            head = self._key_head(T.Bind(task // tiles))

            def query(row: V.Index) -> tuple[V.Index, V.Index]:
                """Its token and head. The last tile repeats the last query."""
                index = T.Bind(tirx.min(task % tiles * count + row, total - 1))
                return index // group, head.number * group + index % group

            low = T.Bind(T.int32(0) + self._seen(head, query(0)[0])[0] // _BLOCK * _BLOCK)
            width = T.Bind(self._seen(head, query(count - 1)[0])[1] - low)
            # The scores are [block][row][position], so a row's needs no register for its address.
            size = self._capacity * count
            scores, gains = (V.scratch(n, "float32") for n in (size, count))
            queries = T.alloc_buffer((count * op.size,), "float32")
            with T.serial(count) as row:
                for channel, value in self._vectors(0, head.image, *query(row)):
                    V.store(queries, row * op.size + channel, value * V.like(value, op.scale))
            keys = head.keys + low * op.size
            self._score(scores, queries, head.cache, keys, _blocks(width), count)
            with T.serial(count) as row:
                shares = _Row(scores, row, count, width)
                V.store(gains, row, self._softmax(shares, low, head, *query(row)))
            pairs = (query(row) for row in range(count))
            starts = [
                ((head.image * self._queries + token) * op.heads + query_head) * op.value_size
                for token, query_head in pairs
            ]
            values = head.keys + self._values + low * op.value_size
            self._mix(scores, gains, head.cache, values, width, starts)

    def _score(
        self,
        scores: Buffer,
        queries: Buffer,
        cache: Buffer,
        keys: V.Index,
        blocks: V.Index,
        count: int,
    ) -> None:
        ukernel, size = floats(self._isa), self._op.size
        with T.serial(blocks) as block:

            def offsets(channel: V.Index) -> Offsets:
                rows = [row * size + channel for row in range(count)]
                return rows, keys + (block * size + channel) * _BLOCK

            zeros = ukernel.zeros(count, _BLOCK // ukernel.lanes)
            tile = ukernel.multiply(zeros, queries, cache, [Run(size, offsets)])
            for row, vector in np.ndindex(count, len(tile[0])):
                at = (block * count + row) * _BLOCK + vector * ukernel.lanes
                V.store(scores, at, tile[row][vector].get())

    def _softmax(
        self, row: "_Row", low: V.Index, key_head: _KeyHead, token: V.Index, head: V.Index
    ) -> Expr:
        """Leaves the numerators in the row, and returns what they must be multiplied by."""
        op, functions = self._op, ActivationFunctions(_BLOCK)
        nothing = V.splat(-np.inf, "float32", _BLOCK)
        first, end = (T.Bind(T.int32(0) + bound - low) for bound in self._seen(key_head, token))
        if op.softcap:
            with row.blocks() as block:
                tamed = functions.tanh(V.held(row[block] * V.like(nothing, 1 / op.softcap)))
                row[block] = tamed * V.like(nothing, op.softcap)
        if op.has_mask:
            self._add_mask(row, (key_head.image, head, token))
        for span in ((0, first), (end, _blocks(row.width) * _BLOCK)):
            with _span(*span) as key:
                V.store(row.scores, row.position(key), V.splat(-np.inf, "float32", 1))
        largest, total = V.Register(nothing), V.Register(V.like(nothing, 0))
        with row.blocks() as block:
            largest.set(tirx.Max(largest.get(), row[block]))
        highest = V.across_lanes(largest, tirx.Max)
        if op.is_safe:
            highest = V.held(tirx.Max(highest, V.like(nothing, float(np.finfo(np.float32).min))))
        with row.blocks() as block:
            share = V.held(functions.exp2((row[block] - highest) * V.like(nothing, LOG2_E)))
            row[block] = share
            total.set(total.get() + share)
        whole = V.held(tirx.Shuffle([V.across_lanes(total, tirx.Add)], [0]))
        gain = V.like(whole, 1) / whole
        return tirx.Select(whole == V.like(whole, 0), whole, gain) if op.is_safe else gain

    def _add_mask(self, row: "_Row", position: Sequence[V.Index]) -> None:
        mask, (*sizes, keys), start = self._tensors[3], self._shapes[3], T.int32(0)
        for index, size in zip(position, sizes, strict=True):
            start = start * size + tirx.min(index, size - 1)
        start = T.Bind(start * keys)
        with T.serial(keys // _BLOCK) as block:
            row[block] = row[block] + V.load(mask, start + block * _BLOCK, _BLOCK)
        with _span(keys // _BLOCK * _BLOCK, keys) as key:
            at = T.Bind(row.position(key))
            V.store(row.scores, at, row.scores[at] + mask[start + key])

    def _mix(
        self,
        shares: Buffer,
        gains: Buffer,
        cache: Buffer,
        values: V.Index,
        width: V.Index,
        starts: list[V.Index],
    ) -> None:
        size, count = self._op.value_size, len(starts)
        lanes = gcd(size, self._isa.lanes)
        ukernel = by_lanes("", lanes, "float32", lambda total, x, w: total + x * w)
        fitting = range(1, (self._isa.registers - 2) // (count + 1) + 1)
        vectors = max(n for n in fitting if size // lanes % n == 0)

        def runs(column: V.Index) -> Iterator[Run]:
            with T.serial(_blocks(width)) as block:

                def offsets(key: V.Index) -> Offsets:
                    rows = [(block * count + row) * _BLOCK + key for row in range(count)]
                    return rows, values + (block * _BLOCK + key) * size + column

                yield Run(tirx.min(width - block * _BLOCK, _BLOCK), offsets)

        with T.serial(size // (vectors * lanes)) as panel:
            column = panel * vectors * lanes
            tile = ukernel.multiply(ukernel.zeros(count, vectors), shares, cache, runs(column))
            for row, vector in np.ndindex(count, vectors):
                gain = tirx.Broadcast(gains[row], lanes) if lanes > 1 else gains[row]
                at = starts[row] + column + vector * lanes
                V.store(self._out, at, tile[row][vector].get() * gain)


class _Row:
    """One query's scores, by blocks of keys."""

    def __init__(self, scores: Buffer, row: V.Index, rows: int, width: V.Index) -> None:
        self.scores, self.width, self._row, self._rows = scores, width, row, rows

    def position(self, key: V.Index) -> V.Index:
        return (key // _BLOCK * self._rows + self._row) * _BLOCK + key % _BLOCK

    @contextmanager
    def blocks(self) -> Iterator[Expr]:
        with T.serial(_blocks(self.width)) as block:
            yield block

    def __getitem__(self, block: V.Index) -> Expr:
        return V.load(self.scores, (block * self._rows + self._row) * _BLOCK, _BLOCK)

    def __setitem__(self, block: V.Index, value: Expr) -> None:
        V.store(self.scores, (block * self._rows + self._row) * _BLOCK, value)
