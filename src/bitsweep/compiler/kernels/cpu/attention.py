"""Causal attention over a key-value cache, for any number of new tokens.

A head's values are cached as [place][channel]. Its keys are [block of places][channel][place], so
that one vector holds a channel of neighbouring places.
"""

from __future__ import annotations

from math import prod

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu.curves import LOG2_E, Curves
from bitsweep.compiler.kernels.cpu.normalize import across_lanes
from bitsweep.compiler.kernels.cpu.vectors import (
    Index,
    Register,
    body,
    held,
    load,
    prim_func,
    splat,
    store,
)
from bitsweep.compiler.kernels.layout import block_size
from bitsweep.models.decoder import Decoder

_CHAINS = 4
"""Independent sums, which hide the latency of a multiply-add."""


def checked_places(decoder: Decoder) -> tirx.PrimFunc:
    """Gives the tokens and their places, or stops before anything is read out of bounds."""
    rows = tirx.Var("rows", "int64")
    with prim_func() as builder:
        tokens, first = (
            T.arg("tokens", T.Buffer((1, rows), "int64")),
            T.arg("first", T.Buffer((1,), "int64")),
        )
        checked, places = (
            T.arg(name, T.Buffer((1, rows), "int64")) for name in ("checked", "places")
        )
        with body():
            fits = tirx.all(rows > 0, first[0] >= 0, first[0] <= decoder.positions - rows)
            _require(fits, f"the model takes from 1 to {decoder.positions} tokens in all")
            with T.serial(rows) as row:
                is_known = tirx.all(tokens[0, row] >= 0, tokens[0, row] < decoder.vocabulary)
                _require(is_known, f"a token must be below {decoder.vocabulary}")
                T.buffer_store(checked, tokens[0, row], [0, row])
                T.buffer_store(places, first[0] + row, [0, row])
    return builder.get()


def _require(condition: Expr, message: str) -> None:
    with T.Assert(condition, message, "ValueError"):
        pass


def cached_attention(decoder: Decoder) -> tirx.PrimFunc:
    rows, width = tirx.Var("rows", "int64"), decoder.width
    _, _, heads, capacity, size = decoder.cache_shape
    with prim_func() as builder:
        projected = T.arg("projected", T.Buffer((1, rows, 3 * width), "float32"))
        places = T.arg("places", T.Buffer((1, rows), "int64"))
        layer = T.arg("layer", T.Buffer((1,), "int32"))
        whole_cache = T.arg("cache", T.Buffer(decoder.cache_shape, "float32"))
        mixed = T.arg("mixed", T.Buffer((1, rows, width), "float32"))
        with body():
            source = T.decl_buffer((rows * 3 * width,), "float32", data=projected.data)
            cache = T.decl_buffer((prod(decoder.cache_shape),), "float32", data=whole_cache.data)
            out = T.decl_buffer((rows * width,), "float32", data=mixed.data)
            with T.parallel(heads) as head, T.serial(tirx.Cast("int32", rows)) as row:
                keys = T.Bind((layer[0] * 2 * heads + head) * capacity * size)
                values, own = keys + heads * capacity * size, T.Bind(row * 3 * width + head * size)
                place, lanes = T.Bind(tirx.Cast("int32", places[0, row])), block_size()
                with T.serial(size) as channel:
                    at = keys + (place // lanes * size + channel) * lanes + place % lanes
                    store(cache, at, source[own + width + channel], 1)
                for at in range(0, size, lanes):
                    store(cache, values + place * size + at, load(source, own + 2 * width + at))
                shares = T.alloc_buffer((capacity,), "float32")
                total = _shares(shares, source, own, cache, keys, place, size)
                sums = [Register(splat(0, "float32")) for _ in range(size // lanes)]
                with T.serial(place + 1) as other:
                    for index, each in enumerate(sums):
                        value = load(cache, values + other * size + index * lanes)
                        each.set(each.get() + tirx.Broadcast(shares[other], lanes) * value)
                for index, each in enumerate(sums):
                    store(out, row * width + head * size + index * lanes, each.get() / total)
    return builder.get()


def _shares(
    shares: Buffer, source: Buffer, query: Index, cache: Buffer, keys: Index, place: Expr, size: int
) -> Expr:
    """Stores the softmax's numerators for the places up to this one, and returns their sum."""
    lanes, nothing = block_size(), splat(-np.inf, "float32")
    blocks, largest, total = place // lanes + 1, Register(nothing), Register(splat(0, "float32"))
    with T.serial(blocks) as block:
        chains = [Register(splat(0, "float32")) for _ in range(_CHAINS)]
        with T.serial(size // _CHAINS) as step:
            for index, chain in enumerate(chains):
                channel = step * _CHAINS + index
                key = load(cache, keys + (block * size + channel) * lanes)
                chain.set(chain.get() + tirx.Broadcast(source[query + channel], lanes) * key)
        score = sum((chain.get() for chain in chains[1:]), chains[0].get())
        is_seen = tirx.Ramp(block * lanes, 1, lanes) <= tirx.Broadcast(place, lanes)
        score = held(tirx.Select(is_seen, score * splat(LOG2_E * size**-0.5, "float32"), nothing))
        store(shares, block * lanes, score)
        largest.set(tirx.Max(largest.get(), score))
    highest = across_lanes(largest, tirx.Max)
    with T.serial(blocks) as block:
        share = held(Curves().exp2(load(shares, block * lanes) - highest))
        store(shares, block * lanes, share)
        total.set(total.get() + share)
    return across_lanes(total, tirx.Add)
