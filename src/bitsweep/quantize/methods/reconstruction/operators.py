"""ONNX operators in torch, for their gradients. Every shape is known from one run of the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from bitsweep.graph.node_runner import NodeRunner
from bitsweep.graph.reading import attribute

Form = Callable[..., Any]
"""From a node's operands to its result, or to a sequence of them."""
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Seen:
    """A node, with what it read and gave in that run."""

    node: onnx.NodeProto
    given: Sequence[np.ndarray]
    results: Sequence[np.ndarray]
    runner: NodeRunner
    device: torch.device

    def __call__(self, name: str, default: Any) -> Any:
        return attribute(self.node, name, default)

    def operand(self, position: int, default: Any) -> Any:
        names = self.node.input
        if position >= len(names) or not names[position]:
            return default
        return self.given[sum(map(bool, names[:position]))].tolist()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def window(self, size: Sequence[int]) -> tuple[list[int], list[int], list[int], list[int]]:
        """Strides, dilations, and the padding before and after."""
        rank = len(size)
        strides, dilations = (self(name, [1] * rank) for name in ("strides", "dilations"))
        sides = np.array([self.given[0].shape[2:], self.shape[2:]])
        wide, narrow = sides[::-1] if self.node.op_type == "ConvTranspose" else sides
        total = (narrow - 1) * strides + (np.array(size) - 1) * dilations + 1 - wide
        before = np.array(self("pads", [0] * 2 * rank)[:rank])
        if (mode := self("auto_pad", b"")).startswith(b"SAME"):
            before = np.maximum(total + (mode == b"SAME_LOWER"), 0) // 2
        return strides, dilations, before.tolist(), (total - before).tolist()


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    margins = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return functional.pad(x, margins, value=value) if any(margins) else x


def _convolution(seen: Seen) -> Form:
    strides, dilations, before, after = seen.window(size := seen.given[1].shape[2:])
    groups = seen("group", 1)
    if seen.node.op_type == "ConvTranspose":
        spread = getattr(functional, f"conv_transpose{len(size)}d")

        def transposed(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
            whole = spread(x, w, None, strides, 0, 0, groups, dilations)
            y = _padded(whole, [-n for n in before], [-n for n in after])
            return y if bias is None else y + bias.reshape(-1, *[1] * len(size))

        return transposed
    convolve = getattr(functional, f"conv{len(size)}d")
    # Its own padding is the same on both sides, and a stride may leave the last of that unread.
    is_even = all(0 <= b - a < s for b, a, s in zip(before, after, strides, strict=True))
    return lambda x, w, bias=None: convolve(
        x if is_even else _padded(x, before, after),
        *(w, bias, strides, before if is_even else 0, dilations, groups),
    )


def _gemm(seen: Seen) -> Form:
    alpha, beta, flips = seen("alpha", 1), seen("beta", 1), (seen("transA", 0), seen("transB", 0))
    return lambda a, b, c=0: (
        alpha * ((a.T if flips[0] else a) @ (b.T if flips[1] else b)) + beta * c
    )


def _pooling(seen: Seen) -> Form:
    strides, dilations, before, after = seen.window(size := seen("kernel_shape", []))
    if seen.node.op_type == "MaxPool":
        largest = getattr(functional, f"max_pool{len(size)}d")
        return lambda x, *_: largest(
            _padded(x, before, after, -np.inf), size, strides, 0, dilations
        )
    mean = getattr(functional, f"avg_pool{len(size)}d")
    ones = np.ones_like(seen.given[0][:1, :1])
    counted = seen.tensor(seen.runner(seen.node, [ones])[0])
    share = counted / mean(_padded(seen.tensor(ones), before, after), size, strides)
    return lambda x: mean(_padded(x, before, after), size, strides) * share


def _picking(seen: Seen) -> Form:
    """Run on the positions of its values, it tells where each result is from. Zero is padding."""
    x = seen.given[0]
    positions = np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape)
    found = seen.runner(seen.node, [positions, *seen.given[1:]])
    picks = [seen.tensor(np.clip(positions, 0, x.size).astype(np.int64)) for positions in found]
    return lambda x, *_: [functional.pad(x.flatten(), (1, 0))[pick] for pick in picks]


def _resize(seen: Seen) -> Form:
    if seen("mode", b"nearest") == b"nearest":
        return _picking(seen)
    corners = seen("coordinate_transformation_mode", b"") == b"align_corners"
    return lambda x, *_: functional.interpolate(x, seen.shape[2:], None, "bilinear", corners)


def _reduction(reduce: Form, seen: Seen) -> Form:
    first = 2 * seen.node.op_type.startswith("Global")
    axes = seen.operand(1, None) or list(range(first, seen.given[0].ndim))
    return lambda x, *_: reduce(x, dim=axes).reshape(seen.shape)


def _norm(seen: Seen) -> Form:
    shape, epsilon = seen.given[0].shape[seen("axis", -1) :], seen("epsilon", 1e-5)
    norm = functional.rms_norm if "RMS" in seen.node.op_type else functional.layer_norm
    return lambda x, channel_scale, bias=0: norm(x, shape, eps=epsilon) * channel_scale + bias


def _channel_norm(seen: Seen) -> Form:
    groups, epsilon = seen("num_groups", seen.shape[1]), seen("epsilon", 1e-5)
    along = -1, *[1] * (len(seen.shape) - 2)

    def normalized(x: Tensor, channel_scale: Tensor, bias: Tensor, *moments: Tensor) -> Tensor:
        if moments:
            x = (x - moments[0].reshape(along)) * (moments[1].reshape(along) + epsilon).rsqrt()
        else:
            x = functional.group_norm(x.contiguous(), groups, eps=epsilon)
        return x * channel_scale.reshape(along) + bias.reshape(along)

    return normalized


def _with(function: Form, **settings: Any) -> Form:
    return lambda x, *_: function(x, **settings)


_PLAIN: dict[str, Form] = {
    **{
        x: getattr(torch, x.lower()) for x in ("Add", "Sub", "Mul", "Div", "Pow", "MatMul", "Where")
    },
    **{x: getattr(torch, x.lower()) for x in ("Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Log")},
    **{x: getattr(torch, x.lower()) for x in ("Sqrt", "Abs", "Neg", "Reciprocal", "IsNaN")},
    **{x: getattr(functional, x.lower()) for x in ("HardSwish", "Softplus", "Mish")},
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Swish": functional.silu,
    "Identity": lambda x: x,
    "Cast": lambda x: x,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
}
_OF_ALL: dict[str, Callable[[Seen], Form]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _norm),
    **{f"{x}Normalization": _channel_norm for x in ("Batch", "Group", "Instance")},
    "Gemm": _gemm,
    "Concat": lambda seen: lambda *parts: torch.cat(parts, seen("axis", 0)),
}
_OF_FIRST: dict[str, Callable[[Seen], Form]] = {
    **dict.fromkeys(("MaxPool", "AveragePool"), _pooling),
    **dict.fromkeys(("Slice", "Split", "Gather", "Pad", "Tile", "Expand"), _picking),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _picking),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), partial(_reduction, torch.mean)),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), partial(_reduction, torch.amax)),
    **dict.fromkeys(
        ("Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        lambda seen: _with(torch.reshape, shape=seen.shape),
    ),
    "ReduceSum": partial(_reduction, torch.sum),
    "ReduceL2": partial(_reduction, torch.linalg.vector_norm),
    "Resize": _resize,
    "Transpose": lambda s: _with(torch.permute, dims=s("perm", [*range(len(s.shape))][::-1])),
    "Softmax": lambda seen: _with(torch.softmax, dim=seen("axis", -1)),
    "Clip": lambda s: _with(torch.clamp, min=s.operand(1, -np.inf), max=s.operand(2, np.inf)),
    "LeakyRelu": lambda s: _with(functional.leaky_relu, negative_slope=s("alpha", 0.01)),
    "Elu": lambda seen: _with(functional.elu, alpha=seen("alpha", 1.0)),
    "Gelu": lambda s: _with(functional.gelu, approximate=s("approximate", b"none").decode()),
    "HardSigmoid": lambda s: lambda x: (x * s("alpha", 0.2) + s("beta", 0.5)).clamp(0, 1),
}
"""Their other operands must be constants."""


def results_of(form: Form, given: Sequence[Tensor]) -> list[Tensor]:
    results = form(*given)
    return [results] if isinstance(results, Tensor) else list(results)


def form_of(seen: Seen, only_first_varies: bool) -> Form | None:
    """None if there is none, or if its attributes make the node compute something else."""
    kind = seen.node.op_type
    make = _OF_ALL.get(kind) or (_OF_FIRST.get(kind) if only_first_varies else None)
    try:
        if not (form := make(seen) if make else _PLAIN.get(kind)):
            return None
        got = [x.cpu().numpy() for x in results_of(form, list(map(seen.tensor, seen.given)))]
    except (RuntimeError, TypeError, ValueError):
        return None
    return form if len(got) == len(seen.results) and all(map(_same, got, seen.results)) else None


def _same(got: np.ndarray, expected: np.ndarray) -> bool:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    size = abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    return np.allclose(got, expected, rtol=0, atol=_TOLERANCE * size, equal_nan=True)
