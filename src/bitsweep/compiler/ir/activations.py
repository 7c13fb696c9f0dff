"""Recognises activation functions by their values, since exporters spell each in many ways."""

import math
from collections.abc import Callable

import numpy as np
from tvm.ir import Call, Expr

from bitsweep.compiler.ir.constants import ARITHMETIC, evaluate, is_constant, scalar
from bitsweep.compiler.ir.epilogue import Step, StepKind
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of
from bitsweep.compiler.ir.ranges import form_of

_Function = Callable[..., np.ndarray]

_erf = np.vectorize(math.erf)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


_ACTIVATIONS: dict[StepKind, _Function] = {
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}
_AS_IN_NUMPY = ("power", "clip", "tanh", "exp", "log", "abs", "negative", "maximum")
_OPERATORS: dict[str, _Function] = {
    **ARITHMETIC,
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    "erf": _erf,
    "sigmoid": _sigmoid,
    "nn.relu": lambda x: np.maximum(x, 0),
    "nn.gelu": _ACTIVATIONS["gelu"],
    "nn.gelu_tanh": _ACTIVATIONS["gelu_tanh"],
}
_LAST_OPERATORS = ("multiply", "divide", "sigmoid", "nn.gelu", "nn.gelu_tanh")
_LONGEST_SPELLING = 10
_FAR = np.geomspace(8, 1e38, 40)
_SAMPLES = np.concatenate([np.linspace(-8, 8, 257), _FAR, -_FAR])


def match_activation(graph: Graph, call: Call) -> tuple[Expr, Step] | None:
    """If the call ends an activation function: that function's input, and the step for it."""
    if op_name(call) == "nn.leakyrelu":
        return call.args[0], Step.of("leaky_relu", float(call.attrs.alpha), 0)
    if op_name(call) == "nn.prelu":
        return _learned_slope(graph, call)
    if op_name(call) not in _LAST_OPERATORS:
        return None
    value: Expr = call
    # The input lies on every path back from the result, so following one path finds it.
    for _ in range(_LONGEST_SPELLING):
        tensors = [part for part in value.args if form_of(part) == form_of(call)]
        if not tensors:
            return None
        with np.errstate(all="ignore"):
            values = _sampled(graph, call, tensors[0], _LONGEST_SPELLING)
        for kind, curve in _ACTIVATIONS.items():
            if values is not None and np.allclose(values, curve(_SAMPLES), rtol=1e-6, atol=1e-6):
                return tensors[0], Step.of(kind, 0, 0)
        if op_name(value := graph.value(tensors[0])) not in _OPERATORS:
            break
    return None


def _learned_slope(graph: Graph, call: Call) -> tuple[Expr, Step] | None:
    """The channels of a kernel of its own are an image's second axis, and otherwise the last."""
    source, slope = call.args
    rank = len(shape_of(source) or ())
    if not rank or not is_constant(graph, slope):
        return None
    slopes = evaluate(graph, slope)
    is_by_channel = call.attrs.axis % rank == (1 if rank == 4 else rank - 1)
    return (source, Step.of("leaky_relu", slopes, 0)) if is_by_channel or slopes.size == 1 else None


def _sampled(graph: Graph, expr: Expr, source: Expr, depth: int) -> np.ndarray | float | None:
    """The expression's values at the samples, if it depends on nothing but the source."""
    if expr.same_as(source):
        return _SAMPLES
    if (number := scalar(graph, expr)) is not None:
        return number
    value = graph.value(expr)
    if op_name(value) not in _OPERATORS or depth == 0:
        return None
    arguments = []
    for argument in value.args:
        if (sampled := _sampled(graph, argument, source, depth - 1)) is None:
            return None
        arguments.append(sampled)
    return _OPERATORS[op_name(value)](*arguments)
