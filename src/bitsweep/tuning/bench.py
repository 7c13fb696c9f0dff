"""Builds, checks and times a few candidates for one kernel, as it would run inside its model."""

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import tirx
from tvm.target import Target

from bitsweep.runtimes.device import Device
from bitsweep.support.numerics import FLOAT_TOLERANCE, relative_error
from bitsweep.support.watchdog import time_limit
from bitsweep.tuning.gpu_bench import GpuProgram

_ROUNDS = 11
_ROUND_SECONDS = 0.003
_LONGEST_SECONDS = 2.0
_HOPELESS_RATIO = 1.5
_MOST_COPIES = 48
_PAST_THE_CACHES = 96 * 2**20

_Tensors = Sequence[tvm.runtime.Tensor]


class Program:
    """Takes turns among copies of its weights, as other layers would push them out of the cache.

    `model_bytes` is the size of all the model's weights.
    """

    def __init__(
        self,
        function: tirx.PrimFunc,
        constants: list[np.ndarray],
        target: Target,
        model_bytes: int,
        device: Device,
    ) -> None:
        self.device = device
        self.library = device.install(
            tirx.build(function.with_attr("global_symbol", "kernel"), target)
        )
        self._kernel = device.timer(self.library, "kernel")
        own_bytes = max(sum(array.nbytes for array in constants), 1)
        copies = max(min(min(model_bytes, _PAST_THE_CACHES) // own_bytes, _MOST_COPIES), 1)
        # Any other device warms a kernel up before it times it, so copies would be wasted.
        turns = range(copies if device.is_this_cpu else 1)
        self._constants = itertools.cycle([list(map(device.tensor, constants)) for _ in turns])

    def call(self, inputs: _Tensors, outputs: _Tensors) -> float:
        return self._kernel(*inputs, *next(self._constants), *outputs)


def compare(
    programs: Sequence[Program | GpuProgram],
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
) -> list[float | None]:
    """Seconds for each program, or None if its result is not the first one's.

    `outputs` hold what the program finds in its outputs, which shows any place that it skips.
    """
    sources, results = (
        list(map(programs[0].device.tensor, arrays)) for arrays in (inputs, outputs)
    )

    def answer(program: Program | GpuProgram) -> list[np.ndarray]:
        for result, before in zip(results, outputs, strict=True):
            result.copyfrom(before)
        with time_limit():
            program.call(sources, results)
        return [result.numpy() for result in results]

    expected = answer(programs[0])
    right = [programs[0], *(p for p in programs[1:] if all(map(_agree, answer(p), expected)))]
    calls = [lambda program=program: program.call(sources, results) for program in right]
    seconds = dict(zip(right, time_in_rounds(calls), strict=True))
    return [seconds.get(program) for program in programs]


def time_in_rounds(calls: Sequence[Callable[..., float]]) -> list[float]:
    """Each call returns its own time. Ratios within a round are steadier than times across them."""
    medians = np.full((_ROUNDS, len(calls)), np.nan)
    running, deadline = list(range(len(calls))), time.monotonic() + _LONGEST_SECONDS
    for round_index in range(_ROUNDS):
        for index in running:
            with time_limit():
                ends = time.monotonic() + _ROUND_SECONDS
                samples = [calls[index]() for _ in range(2)]
                while time.monotonic() < ends:
                    samples.append(calls[index]())
            medians[round_index, index] = np.median(samples)
        ratios = np.nanmedian(medians / medians[:, :1], axis=0)
        if round_index >= 2:
            if time.monotonic() > deadline:
                break
            running = [0, *(i for i in running[1:] if ratios[i] < _HOPELESS_RATIO * ratios.min())]
    return list(map(float, ratios * np.nanmedian(medians[:, 0])))


def _agree(got: np.ndarray, expected: np.ndarray) -> bool:
    if got.dtype.kind in "iu" and got.dtype.itemsize <= 2:
        return bool(abs(got.astype(np.int32) - expected).max() <= 1)
    if got.dtype.itemsize == 2:
        got, expected = got.astype(np.float32), expected.astype(np.float32)
    return relative_error([got], [expected]) <= FLOAT_TOLERANCE
