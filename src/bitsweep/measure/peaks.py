"""The fastest that this CPU multiplies and reads, which no kernel can beat."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.target import Target
from tvm.tirx.script import builder as T

from bitsweep.compiler.kernels.cpu import bfloat
from bitsweep.compiler.kernels.cpu.arithmetic import direct_arithmetic, population_counts, words
from bitsweep.compiler.kernels.cpu.isa import InstructionSet, instruction_set_of
from bitsweep.compiler.kernels.cpu.multiply_add import Arithmetic
from bitsweep.compiler.kernels.cpu.vectors import (
    Register,
    argument,
    body,
    load,
    prim_func,
    splat,
    store,
)
from bitsweep.compiler.kernels.spec import Conv, Storage, Window
from bitsweep.runtimes.device import Device
from bitsweep.watchdog import time_limit

_STEPS = 128
_REPEATS = 500
_STREAMS = 8
_FOOTPRINTS = [2**power for power in range(16, 30, 2)]
_BYTES_PER_CALL = 2**25
_ROUNDS = 12
_ROUND_SECONDS = 0.02
_SLOT = 1024
"""Elements between the threads' results."""

_LARGEST_UPLOAD = 2**26

_Trial = tuple[Callable[[], float], float]
"""A call that gives its seconds, and the operations or bytes in it."""


@dataclass(frozen=True)
class _Bench:
    target: Target
    threads: int
    device: Device

    @property
    def isa(self) -> InstructionSet:
        return instruction_set_of(self.target)

    def call(self, function: tirx.PrimFunc, *arguments: Any) -> Callable[[], float]:
        built = tirx.build(function.with_attr("global_symbol", "trial"), self.target)
        return partial(self.device.timer(self.device.install(built), "trial"), *arguments)


def measure_peaks(target: Target, threads: int, device: Device) -> dict[str, Any]:
    """Operations a second, two for a multiply-add, and bytes a second by the size that is read."""
    rates, bench = measure_arithmetic(target, threads, device), _Bench(target, threads, device)
    sizes = [size for size in _FOOTPRINTS if device.is_this_cpu or size <= _LARGEST_UPLOAD]
    memory = device.tensor(np.ones(sizes[-1] // 4, np.float32))
    pairs = zip(sizes, _best_rates([_reading(memory, size, bench) for size in sizes]), strict=True)
    return {
        "operations_per_second": rates,
        "bandwidth": [{"bytes": size, "bytes_per_second": rate} for size, rate in pairs],
    }


def measure_arithmetic(
    target: Target, threads: int, device: Device, kinds: Collection[str] | None = None
) -> dict[str, float]:
    device.use_threads(threads)
    bench = _Bench(target, threads, device)
    isa = bench.isa
    types = {
        "fp32": (direct_arithmetic(Conv(Window()), isa), "float32", "float32"),
        "int8": (direct_arithmetic(Conv(Window(), 1, "int8", True), isa), "uint8", "int8"),
    }
    types["int16"] = (words(isa), "int16", "int16") if isa.word_pairs else types["int8"]
    types["bit-serial"] = (population_counts(isa), "int32", "int32")
    if isa.bfloat_dot:
        halves = Conv(Window(), storage=Storage("bfloat16", 16), rounding="bfloat16")
        types["bf16"] = (direct_arithmetic(halves, isa), "uint16", "uint16")
    wanted = [kind for kind in types if kinds is None or kind in kinds]
    return dict(
        zip(
            wanted, _best_rates([_multiplying(*types[kind], bench) for kind in wanted]), strict=True
        )
    )


def _best_rates(trials: list[_Trial]) -> list[float]:
    """Noise only ever slows a trial, and taking turns spreads each one's chances over time."""
    best = [0.0] * len(trials)
    for _ in range(_ROUNDS):
        for index, (call, amount) in enumerate(trials):
            deadline = time.perf_counter() + _ROUND_SECONDS
            with time_limit():
                while time.perf_counter() < deadline:
                    best[index] = max(best[index], amount / call())
    return best


def _multiplying(math: Arithmetic, x_type: str, w_type: str, bench: _Bench) -> _Trial:
    """A register tile whose operands stay in the first cache."""
    isa, threads = bench.isa, bench.threads
    pixels, vectors = (isa.registers - 3 - math.scratch) // 2, 2
    pixels, width = min(pixels, 12), vectors * math.lanes
    arrays = [
        np.ones(pixels * _STEPS * math.depth, x_type),
        np.ones(width * _STEPS * math.depth, w_type),
        np.zeros(threads * _SLOT, math.accumulator),
    ]
    with prim_func() as builder:
        x, w, out = (argument("array", array.size, array.dtype.name) for array in arrays)
        # Given as an argument, the count keeps LLVM from unrolling and spilling.
        steps = T.arg("steps", tirx.Var("steps", "int32"))
        with body(), T.parallel(threads) as thread, T.serial(_REPEATS):
            if isa.bfloat_dot and math.kind == "bf16":
                bfloat.define_dot(isa.bfloat_dot, isa.lanes)
            places = [
                [thread * _SLOT + p * width + v * math.lanes for v in range(vectors)]
                for p in range(pixels)
            ]
            tile = [[Register(load(out, at, math.lanes)) for at in row] for row in places]
            with T.serial(steps) as step:
                rows = [(step * pixels + p) * math.depth for p in range(pixels)]
                math.step(tile, x, rows, w, step * width * math.depth)
            for row, registers in zip(places, tile, strict=True):
                for at, register in zip(row, registers, strict=True):
                    store(out, at, register.get(), math.lanes)
    call = bench.call(builder.get(), *map(bench.device.tensor, arrays), _STEPS)
    depth = 8 * arrays[0].itemsize if math.kind == "bit-serial" else math.depth
    return call, 2 * threads * _REPEATS * _STEPS * pixels * width * depth


def _reading(memory: tvm.runtime.Tensor, size: int, bench: _Bench) -> _Trial:
    """Each thread sums its own part, over and over."""
    isa, threads = bench.isa, bench.threads
    lanes, repeats = isa.lanes, max(_BYTES_PER_CALL // size, 1)
    steps = max(size // (4 * threads * _STREAMS * lanes), 1)
    with prim_func() as builder:
        source = argument("source", memory.shape[0], "float32")
        out = argument("out", threads * _SLOT, "float32")
        with body(), T.parallel(threads) as thread:
            sums = [Register(splat(0, "float32", lanes)) for _ in range(_STREAMS)]
            with T.serial(repeats), T.serial(steps) as step:
                for index, total in enumerate(sums):
                    at = ((thread * steps + step) * _STREAMS + index) * lanes
                    total.set(total.get() + load(source, at, lanes))
            for index, total in enumerate(sums):
                store(out, thread * _SLOT + index * lanes, total.get(), lanes)
    call = bench.call(
        builder.get(), memory, bench.device.tensor(np.zeros(threads * _SLOT, np.float32))
    )
    return call, 4 * threads * repeats * steps * _STREAMS * lanes
