"""The scores of one tile of queries, and their softmax."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import log2
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu import avx512
from bitsweep.compiler.backends.cpu.activations import LOG2_E, ActivationFunctions
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.ir.attention import Attention
from bitsweep.formats import PROBABILITY_STEPS

BLOCK = 16
"""So many keys are one vector."""
_ROUNDER = 2.0**23
"""Adding it to a small positive number rounds that, and leaves it in the low bits."""
_LEAST_EXPONENT = -60
"""Of two. Its power is nothing beside one step, and is not yet a slow denormal number."""


def blocks_of(count: V.Index, size: int = BLOCK) -> V.Index:
    return (count + size - 1) // size


class Query(NamedTuple):
    """It sees the tile's keys from `first` to before `end`."""

    image: V.Index
    head: V.Index
    token: V.Index
    first: V.Index
    end: V.Index


class Mask(NamedTuple):
    values: Buffer
    shape: Sequence[V.Index]

    def start(self, query: Query) -> Expr:
        images, heads, tokens, keys = self.shape
        image = query.image % (images if isinstance(images, int) else V.at_least_one(images))
        head, token = tirx.min(query.head, heads - 1), tirx.min(query.token, tokens - 1)
        return T.Bind(T.int32(0) + ((image * heads + head) * tokens + token) * keys)


@contextmanager
def _span(first: V.Index, end: V.Index) -> Iterator[Expr]:
    """A loop that is empty unless `end` is the larger."""
    with T.serial(tirx.max(end - first, 0)) as step:
        yield first + step


def _keys_before(end: V.Index, block: V.Index) -> Expr:
    """A truth value for each of a block's keys."""
    return tirx.Ramp(T.int32(0), 1, BLOCK) < tirx.Broadcast(T.Bind(end - block * BLOCK), BLOCK)


class Scores:
    """They are [block][row][key], so that a row's needs no register for its address.

    Of room for `capacity` keys, so many `blocks` are used.
    """

    def __init__(
        self, op: Attention, isa: InstructionSet, rows: int, capacity: V.Index, blocks: V.Index
    ) -> None:
        self._op, self._isa, self.rows, self.blocks = op, isa, rows, blocks
        self.memory = V.scratch(capacity * rows, "float32")

    def offset(self, row: V.Index, block: V.Index) -> V.Index:
        return (block * self.rows + row) * BLOCK

    def __getitem__(self, place: tuple[V.Index, V.Index]) -> Expr:
        return V.load(self.memory, self.offset(*place), BLOCK)

    def __setitem__(self, place: tuple[V.Index, V.Index], value: Expr) -> None:
        V.store(self.memory, self.offset(*place), value)

    def softmax(
        self,
        query_of: Callable[[V.Index], Query],
        masks: Sequence[Mask],
        store_bytes: Callable[[V.Index, V.Index, Expr], None] | None = None,
    ) -> Buffer:
        """Returns what each row's numerators must be multiplied by.

        These replace the scores, unless `store_bytes` takes them by their row and block.
        """
        gains, highest = (T.alloc_buffer((self.rows,), "float32") for _ in range(2))
        # A row is one long chain of dependent instructions. In two short loops, rows overlap.
        with T.serial(self.rows) as row:
            self._restrict(row, query_of(row), masks)
            V.store(highest, row, self._highest(row))
        with T.serial(self.rows) as row:
            top = V.held(tirx.Broadcast(highest[row], BLOCK))
            total = V.Register(V.like(top, 0))
            with T.serial(self.blocks) as block:
                numerator = V.held(self._numerator(V.held(self[row, block] - top)))
                total.set(total.get() + numerator)
                raised = numerator + V.like(top, _ROUNDER)
                if store_bytes:
                    store_bytes(row, block, V.cast("uint8", V.reinterpret("uint32", raised)))
                elif self._op.rounds_probabilities:
                    self[row, block] = V.held(raised) - V.like(top, _ROUNDER)
                else:
                    self[row, block] = numerator
            whole = V.held(tirx.Shuffle([V.across_lanes(total, tirx.Add)], [0]))
            gain = V.like(whole, 1) / whole
            if self._op.is_safe:
                gain = tirx.Select(whole == V.like(whole, 0), whole, gain)
            V.store(gains, row, gain)
        return gains

    def _numerator(self, below: Expr) -> Expr:
        """Of a score so far below the highest. One that will be rounded is in its steps."""
        if not self._op.rounds_probabilities:
            return ActivationFunctions(BLOCK).exp2(below * V.like(below, LOG2_E))
        exponent = V.held(below * V.like(below, LOG2_E) + V.like(below, log2(PROBABILITY_STEPS)))
        least = V.like(below, _LEAST_EXPONENT)
        functions = ActivationFunctions(BLOCK, has_avx512=avx512.is_in(self._isa))
        return functions.exp2(tirx.Select(exponent < least, least, exponent))

    def _restrict(self, row: V.Index, query: Query, masks: Sequence[Mask]) -> None:
        """Caps and masks a row's scores, and hides the keys that its query does not see."""
        hidden, softcap = V.splat(-np.inf, "float32", BLOCK), self._op.softcap
        if softcap:
            with T.serial(self.blocks) as block:
                scaled = V.held(self[row, block] * V.like(hidden, 1 / softcap))
                self[row, block] = ActivationFunctions(BLOCK).tanh(scaled) * V.like(hidden, softcap)
        for mask in masks:
            self._add(row, mask, mask.start(query))
        if self._op.window:
            with T.serial(blocks_of(query.first)) as block:
                is_early = _keys_before(query.first, block)
                self[row, block] = tirx.Select(is_early, hidden, self[row, block])
        with _span(query.end // BLOCK, self.blocks) as block:
            self[row, block] = tirx.Select(_keys_before(query.end, block), self[row, block], hidden)

    def _add(self, row: V.Index, mask: Mask, start: V.Index) -> None:
        keys = mask.shape[-1]
        with T.serial(keys // BLOCK) as block:
            self[row, block] += V.load(mask.values, start + block * BLOCK, BLOCK)
        with _span(keys // BLOCK, blocks_of(keys)) as block:
            lanes = tirx.Ramp(start + block * BLOCK, 1, BLOCK)
            inside = _keys_before(keys, block)
            self[row, block] += tirx.op.masked_load(f"float32x{BLOCK}", mask.values, lanes, inside)

    def _highest(self, row: V.Index) -> Expr:
        lowest = float(np.finfo(np.float32).min) if self._op.is_safe else -np.inf
        largest = V.Register(V.splat(lowest, "float32", BLOCK))
        with T.serial(self.blocks) as block:
            largest.set(tirx.Max(largest.get(), self[row, block]))
        return tirx.Shuffle([V.across_lanes(largest, tirx.Max)], [0])
