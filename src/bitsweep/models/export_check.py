"""Whether an exported graph gives the outputs of its source."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, helper

from bitsweep.graph.onnx_file import is_quantized
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import copy_of
from bitsweep.graph.rewrites.dither import dithered
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import (
    FLOAT_TOLERANCE,
    QUANTIZED_ERROR_RATIO,
    is_silent,
    mismatch,
    relative_error,
)

Batch = list[np.ndarray]
Forward = Callable[[Batch], Batch]

_MOST_VALUES = 2**24
"""Once the outputs hold this many, no further input is tried."""
_ELEMENT_TOLERANCE = 0.05
"""For one value, in an output that is right as a whole. Small ones are mostly rounding."""
_NUDGE, _NUDGES = 2e-6, 3
_INTEGER_PRODUCTS = {"QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger"}
_INTEGER_PRODUCTS |= {"MatMulIntegerToFloat", "DynamicQuantizeMatMul"}


@dataclass(frozen=True)
class ExportVerdict:
    """`error` is the largest relative one. `silent` names the outputs that stayed near zero.

    `shapes` are those of the source's outputs for the first batch.
    """

    error: float
    fault: str | None
    silent: list[str]
    shapes: list[tuple[int, ...]]


def exact_runner(model: onnx.ModelProto) -> Forward:
    return OnnxRuntime(model, threads=1, optimize=False).run


def compare_outputs(
    normal: onnx.ModelProto,
    exported: Forward,
    source: Forward,
    batches: Iterable[Batch],
    tolerance: float,
) -> ExportVerdict:
    tried, got, want = [], [], []
    with ThreadPoolExecutor(1) as pool:
        for batch in batches:
            tried.append(batch)
            running = pool.submit(exported, batch)
            # First, so that the error is the source's where neither can run.
            want.append(source(batch))
            got.append(running.result())
            if sum(array.size for outputs in got for array in outputs) >= _MOST_VALUES:
                break
    shapes = [array.shape for array in want[0]]
    if len(got[0]) != len(shapes):
        return ExportVerdict(np.inf, f"it has {len(got[0])} outputs, not {len(shapes)}", [], shapes)

    @cache
    def nearby() -> list[Batch]:
        return [_by_output(outputs) for outputs in _nudged_runs(normal, exported, tried)]

    faults, silent, ours, theirs = [], [], _by_output(got), _by_output(want)
    for index, value in enumerate(normal.graph.output):
        fault = _fault(ours[index], theirs[index], tolerance)
        if fault and not _is_rounding(ours[index], theirs[index], [n[index] for n in nearby()]):
            faults.append(f"output {value.name!r} {fault}")
        if theirs[index].dtype.kind == "f" and is_silent(theirs[index]):
            silent.append(value.name)
    return ExportVerdict(relative_error(ours, theirs), next(iter(faults), None), silent, shapes)


def _by_output(batches: Sequence[Batch]) -> Batch:
    """The batches joined. An output whose shape depends on the values is flattened."""
    if len(batches) == 1:
        return [np.atleast_1d(array) for array in batches[0]]
    return [
        np.concatenate(
            arrays, axis=0 if arrays[0].ndim and len({a.shape for a in arrays}) == 1 else None
        )
        for arrays in zip(*batches, strict=True)
    ]


def _fault(got: np.ndarray, want: np.ndarray, tolerance: float) -> str | None:
    fault = mismatch(got, want, tolerance)
    if not fault or got.dtype != want.dtype or want.dtype.kind != "f":
        return fault
    if relative_error([got], [want]) > tolerance:
        return fault
    # In half precision, rounding alone can swamp a small value.
    return mismatch(got, want, _ELEMENT_TOLERANCE) if tolerance <= FLOAT_TOLERANCE else None


def _is_rounding(got: np.ndarray, want: np.ndarray, nearby: Batch) -> bool:
    """Whether a nudge moves the output as far, as it does with near ties and quantized values."""
    if got.dtype != want.dtype:
        return False
    moved = max(relative_error([candidate], [got]) for candidate in nearby)
    return moved > 0 and relative_error([want], [got]) <= QUANTIZED_ERROR_RATIO * moved


def _nudged_runs(
    normal: onnx.ModelProto, exported: Forward, batches: Sequence[Batch]
) -> Iterator[list[Batch]]:
    rng = np.random.default_rng(0)

    def nudged(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        size = max(_NUDGE, float(np.finfo(array.dtype).eps))
        return np.asarray(array * (1 + size * rng.standard_normal(array.shape)), array.dtype)

    run = exact_runner(dithered(normal)) if is_quantized(normal) else exported
    for _ in range(_NUDGES):
        yield [run(list(map(nudged, batch))) for batch in batches]


def original_runner(original: onnx.ModelProto) -> Forward:
    """Runs a quantized file as it came, without the leave to round MatMulNBits' inputs."""
    model = copy_of(original)
    for node in model.graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0
    return exact_runner(model)


def may_saturate(original: onnx.ModelProto) -> bool:
    """Without VNNI, ONNX Runtime on x86 adds pairs of byte products in 16 bits."""
    graph = original.graph
    signed = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.INT8}
    if not any(n.op_type in _INTEGER_PRODUCTS and signed.intersection(n.input) for n in graph.node):
        return False
    x, weights = np.full((4, 16), 255, np.uint8), np.full((16, 16), 127, np.int8)
    probe = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [onnx.numpy_helper.from_array(weights, "w")],
    )
    opsets = [helper.make_opsetid("", 13)]
    (sums,) = exact_runner(helper.make_model(probe, opset_imports=opsets, ir_version=8))([x])
    return not np.array_equal(sums, x.astype(np.int32) @ weights)


def require_right(verdict: ExportVerdict, inputs: str) -> None:
    if verdict.fault:
        raise BitsweepError(
            f"The exported graph differs from the source on {inputs}: {verdict.fault}. "
            "Export the model to ONNX in another way, and report it."
        )
