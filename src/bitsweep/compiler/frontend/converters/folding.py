"""The operators that compute sizes from sizes, evaluated while the model is imported."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto
from tvm import tirx

from bitsweep.compiler.frontend.node import Node
from bitsweep.compiler.frontend.size_tracker import (
    Size,
    SizeTracker,
    UnknownError,
    as_expr,
    size_array,
)
from bitsweep.compiler.ir.ranges import product

Fold = Callable[[SizeTracker, Node, list[np.ndarray]], Any]
"""From the values of the node's inputs to those of its result. None if it has no rule for them."""


def identity(_tracker: SizeTracker, _node: Node, values: list[np.ndarray]) -> Any:
    return values[0]


def cast(_tracker: SizeTracker, node: Node, values: list[np.ndarray]) -> Any:
    return values[0] if node.attrs["to"] == TensorProto.INT64 else None


def concat(_tracker: SizeTracker, node: Node, values: list[np.ndarray]) -> Any:
    return np.concatenate(values, node.attrs.get("axis", 0))


def gather(tracker: SizeTracker, node: Node, values: list[np.ndarray]) -> Any:
    return np.take(values[0], tracker.numbers(node.inputs[1]), node.attrs.get("axis", 0))


def reshape(tracker: SizeTracker, node: Node, values: list[np.ndarray]) -> Any:
    return values[0].reshape(tracker.numbers(node.inputs[1]))


def squeeze(tracker: SizeTracker, node: Node, values: list[np.ndarray]) -> Any:
    return values[0].squeeze(tuple(tracker.numbers(node.inputs[1])) if values[1:] else None)


def unsqueeze(tracker: SizeTracker, node: Node, values: list[np.ndarray]) -> Any:
    return np.expand_dims(values[0], tuple(tracker.numbers(node.inputs[1])))


def slice_(tracker: SizeTracker, node: Node, values: list[np.ndarray]) -> Any:
    if values[0].ndim != 1:
        return None
    start, end = (tracker.numbers(bound)[0] for bound in node.inputs[1:3])
    step = 1 if node.inputs[4] is None else tracker.numbers(node.inputs[4])[0]
    return values[0][start:end:step]


def reduce_prod(_tracker: SizeTracker, node: Node, values: list[np.ndarray]) -> Any:
    if values[0].ndim != 1:
        return None
    shape = [1] if node.attrs.get("keepdims", 1) else []
    return size_array([product(list(values[0]))]).reshape(shape)


def equal(tracker: SizeTracker, _node: Node, values: list[np.ndarray]) -> Any:
    def are_equal(one: Size, other: Size) -> bool:
        difference = tracker.simplify(as_expr(one) - other)
        if isinstance(difference, int):
            return difference == 0
        if tracker.can_prove(tirx.NE(difference, as_expr(0))):
            return False
        raise UnknownError

    return _broadcast(are_equal, values).astype(bool)


def _broadcast(rule: Callable[..., Any], values: list[np.ndarray]) -> np.ndarray:
    together = np.broadcast(*values)
    return size_array([rule(*sizes) for sizes in together]).reshape(together.shape)


def _elementwise(rule: Callable[..., Size]) -> Fold:
    return lambda tracker, _, values: _broadcast(partial(rule, tracker), values)


add = _elementwise(lambda _, a, b: a + b)
subtract = _elementwise(lambda _, a, b: a - b)
multiply = _elementwise(lambda _, a, b: a * b)
divide = _elementwise(lambda tracker, a, b: tracker.non_negative(a) // tracker.non_negative(b))
modulo = _elementwise(lambda tracker, a, b: tracker.non_negative(a) % tracker.non_negative(b))
negate = _elementwise(lambda _, a: 0 - a)
absolute = _elementwise(
    lambda tracker, a: abs(a) if isinstance(a, int) else tracker.non_negative(a)
)
minimum = _elementwise(lambda _, *sizes: reduce(tirx.min, map(as_expr, sizes)))
maximum = _elementwise(lambda _, *sizes: reduce(tirx.max, map(as_expr, sizes)))
where = _elementwise(lambda _, condition, a, b: a if condition else b)
