"""Causal attention over a key-value cache, for any number of new tokens.

A head's values are cached as [position][channel] and its keys as [block][channel][position], so
that one vector holds a channel of neighbouring positions.
"""

from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.activations import LOG2_E, ActivationFunctions
from bitsweep.results.decoder import Decoder

_CHAINS = 4
"""Independent sums, which hide the latency of a multiply-add."""


def checked_positions(decoder: Decoder) -> tirx.PrimFunc:
    """Gives the tokens and their positions, or stops before anything is read out of bounds."""
    rows = tirx.Var("rows", "int64")
    with V.prim_func() as builder:
        tokens = T.arg("tokens", T.Buffer((1, rows), "int64"))
        first = T.arg("first", T.Buffer((1,), "int64"))
        checked, positions = (
            T.arg(name, T.Buffer((1, rows), "int64")) for name in ("checked", "positions")
        )
        with V.body():
            fits = tirx.all(rows > 0, first[0] >= 0, first[0] <= decoder.positions - rows)
            _require(fits, f"the model takes from 1 to {decoder.positions} tokens in all")
            with T.serial(rows) as row:
                is_known = tirx.all(tokens[0, row] >= 0, tokens[0, row] < decoder.vocabulary)
                _require(is_known, f"a token must be below {decoder.vocabulary}")
                T.buffer_store(checked, tokens[0, row], [0, row])
                T.buffer_store(positions, first[0] + row, [0, row])
    return builder.get()


def _require(condition: Expr, message: str) -> None:
    with T.Assert(condition, message, "ValueError"):
        pass


def cached_attention(decoder: Decoder, lanes: int) -> tirx.PrimFunc:
    rows, width = tirx.Var("rows", "int64"), decoder.width
    _, _, heads, capacity, size = decoder.cache_shape
    with V.prim_func() as builder:
        projected = T.arg("projected", T.Buffer((1, rows, 3 * width), "float32"))
        positions = T.arg("positions", T.Buffer((1, rows), "int64"))
        layer = T.arg("layer", T.Buffer((1,), "int32"))
        whole_cache = T.arg("cache", T.Buffer(decoder.cache_shape, "float32"))
        mixed = T.arg("mixed", T.Buffer((1, rows, width), "float32"))
        with V.body():
            source = T.decl_buffer((rows * 3 * width,), "float32", data=projected.data)
            cache = T.decl_buffer((prod(decoder.cache_shape),), "float32", data=whole_cache.data)
            out = T.decl_buffer((rows * width,), "float32", data=mixed.data)
            with T.parallel(heads) as head, T.serial(tirx.Cast("int32", rows)) as row:
                keys = T.Bind((layer[0] * 2 * heads + head) * capacity * size)
                values, own = keys + heads * capacity * size, T.Bind(row * 3 * width + head * size)
                position = T.Bind(tirx.Cast("int32", positions[0, row]))
                with T.serial(size) as channel:
                    at = keys + (position // lanes * size + channel) * lanes + position % lanes
                    V.store(cache, at, source[own + width + channel])
                for at in range(0, size, lanes):
                    value = V.load(source, own + 2 * width + at, lanes)
                    V.store(cache, values + position * size + at, value)
                shares = T.alloc_buffer((capacity,), "float32")
                total = _shares(shares, source, own, cache, keys, position, size, lanes)
                sums = [V.Register(V.splat(0, "float32", lanes)) for _ in range(size // lanes)]
                with T.serial(position + 1) as other:
                    for index, each in enumerate(sums):
                        value = V.load(cache, values + other * size + index * lanes, lanes)
                        each.set(each.get() + tirx.Broadcast(shares[other], lanes) * value)
                for index, each in enumerate(sums):
                    V.store(out, row * width + head * size + index * lanes, each.get() / total)
    return builder.get()


def _shares(
    shares: Buffer,
    source: Buffer,
    query: V.Index,
    cache: Buffer,
    keys: V.Index,
    position: Expr,
    size: int,
    lanes: int,
) -> Expr:
    """Stores the softmax's numerators for the positions up to this one, and returns their sum."""
    nothing = V.splat(-np.inf, "float32", lanes)
    blocks = position // lanes + 1
    largest = V.Register(nothing)
    total = V.Register(V.splat(0, "float32", lanes))
    with T.serial(blocks) as block:
        chains = [V.Register(V.splat(0, "float32", lanes)) for _ in range(_CHAINS)]
        with T.serial(size // _CHAINS) as step:
            for index, chain in enumerate(chains):
                channel = step * _CHAINS + index
                key = V.load(cache, keys + (block * size + channel) * lanes, lanes)
                chain.set(chain.get() + tirx.Broadcast(source[query + channel], lanes) * key)
        score = sum((chain.get() for chain in chains[1:]), chains[0].get())
        is_seen = tirx.Ramp(block * lanes, 1, lanes) <= tirx.Broadcast(position, lanes)
        score = V.held(
            tirx.Select(is_seen, score * V.splat(LOG2_E * size**-0.5, "float32", lanes), nothing)
        )
        V.store(shares, block * lanes, score)
        largest.set(tirx.Max(largest.get(), score))
    highest = V.across_lanes(largest, tirx.Max)
    with T.serial(blocks) as block:
        share = V.held(
            ActivationFunctions(lanes).exp2(V.load(shares, block * lanes, lanes) - highest)
        )
        V.store(shares, block * lanes, share)
        total.set(total.get() + share)
    return V.across_lanes(total, tirx.Add)
