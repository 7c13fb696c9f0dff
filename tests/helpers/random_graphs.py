"""Seeded graphs of common operators, with optional inputs left out and very uneven channels."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from bitsweep.graph.node_runner import NodeRunner
from helpers.graphs import Builder

_MOST_VALUES = 12_000
_ABSENT = ""


@dataclass(frozen=True, eq=False)
class Tensor:
    """`sample` is its value for one input. The batch is always the first axis."""

    name: str
    sample: np.ndarray

    @property
    def shape(self):
        return self.sample.shape

    @property
    def rank(self):
        return self.sample.ndim

    @property
    def channel_axis(self):
        return 1 if self.rank == 4 else self.rank - 1

    @property
    def channels(self):
        return self.shape[self.channel_axis]


def random_graph(seed):
    return _Generator(seed).model()


class _Generator:
    """Each step takes a tensor and gives the next, or None if it does not apply to that one."""

    def __init__(self, seed):
        self.rng, self.g = np.random.default_rng(seed), Builder()
        opsets = [helper.make_opsetid("", self.g.opset)]
        self.run = NodeRunner(onnx.ModelProto(ir_version=10, opset_import=opsets), threads=1)
        self.tensors = []

    def model(self):
        sizes = self.pick([3, 12, 12], [8, 9, 14], [16, 8, 8], [3, 16, 10], [7, 24], [10, 32], [40])
        sample = self.rng.normal(size=[1, *sizes]).astype(np.float32)
        self.tensors.append(Tensor(self.g.input(["N", *sizes]), sample))
        steps = [self.layer] * 5 + [self.activation, self.combine, self.concat] * 2
        steps += [self.depthwise, self.upconvolve, self.split, self.slice, self.resize, self.pad]
        steps += [self.clip, self.pool, self.reduce, self.norm, self.reshape, self.transpose]
        steps += [self.softmax, self.gate, self.attend, self.by_constant, self.residual]
        last, count = self.layer(self.tensors[0]), self.rng.integers(8, 20)
        while len(self.g.nodes) < count:
            source = last if self.chance(0.7) else self.pick(*self.tensors)
            last = self.pick(*steps)(source) or last
        self.layer(last)
        read = {name for node in self.g.nodes for name in node.input}
        ends = [x.name for x in self.tensors[1:] if x.name not in read or self.chance(0.03)]
        return self.g.model(*ends, dtype="float32")

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def integers(self, values):
        return np.array(values, np.int64)

    def optional(self, value):
        return value if self.chance() else _ABSENT

    def gains(self, count):
        """Channels differ by up to a thousand times."""
        return 10 ** (self.pick(0, 1, 1.5, 1.5) * self.rng.uniform(-1, 1, count))

    def nodes(self, operator, *inputs, outputs=1, **attributes):
        inputs = list(inputs)
        if self.chance():
            # An absent last input may have an empty name, or no entry at all.
            while inputs[-1] is _ABSENT:
                inputs.pop()
        names, values = [], []
        for operand in inputs:
            if operand is _ABSENT:
                names.append(_ABSENT)
            elif isinstance(operand, Tensor):
                names.append(operand.name)
                values.append(operand.sample)
            else:
                array = np.asarray(operand)
                values.append(array if array.dtype == np.int64 else array.astype(np.float32))
                names.append(self.g.constant(values[-1], values[-1].dtype))
        name = self.g(operator, *names, **attributes)
        node = self.g.nodes[-1]
        node.output.extend(f"{name}_{index}" for index in range(1, outputs))
        results = list(map(Tensor, node.output, self.run(node, values)))
        self.tensors += results
        return results

    def node(self, operator, *inputs, **attributes):
        return self.nodes(operator, *inputs, **attributes)[0]

    def weights(self, x, outputs, *rest):
        """As [output][the rest], scaled so that values stay in a sane range."""
        size = np.sqrt(np.mean(np.square(x.sample)) * np.prod(rest)) + 1e-3
        gains = self.gains(outputs)
        weights = self.rng.normal(size=(outputs, *rest)) / size
        return weights * gains.reshape(-1, *[1] * len(rest)), self.rng.normal(0, 0.3) * gains

    def layer(self, x, outputs=None, keeps_size=False):
        outputs = outputs or self.pick(4, 8, 12, 16, 16, 19, 32)
        if x.rank == 4:
            kernel = self.pick(1, 1, 3, 3, 5)
            group = 2 if not (x.channels % 2 or outputs % 2) and self.chance(0.15) else 1
            weights, bias = self.weights(x, outputs, x.channels // group, kernel, kernel)
            stride = 1 if keeps_size else self.pick(1, 1, 2)
            margins = self.pick({"pads": [kernel // 2] * 4}, {"auto_pad": "SAME_UPPER"})
            options = {"strides": [stride] * 2, "group": group, **margins}
            return self.node("Conv", x, weights, self.optional(bias), **options)
        weights, bias = self.weights(x, outputs, x.channels)
        if x.rank == 2 and self.chance(0.7):
            flips = self.pick(0, 1)
            stored = weights if flips else weights.T
            return self.node("Gemm", x, stored, self.optional(bias), transB=flips)
        product = self.node("MatMul", x, weights.T)
        return self.node("Add", product, bias) if self.chance() else product

    def depthwise(self, x):
        if x.rank == 2:
            return None
        channels, axes = x.shape[1], x.rank - 2
        kernel, dilation = self.pick(3, 3, 5), self.pick(1, 1, 2)
        weights, bias = self.weights(x, channels * self.pick(1, 1, 1, 2), 1, *[kernel] * axes)
        options = {"pads": [kernel // 2 * dilation] * 2 * axes, "dilations": [dilation] * axes}
        options |= {"strides": [self.pick(1, 1, 2)] * axes, "group": channels}
        return self.node("Conv", x, weights, self.optional(bias), **options)

    def upconvolve(self, x):
        if x.rank != 4 or x.sample.size * 4 > _MOST_VALUES:
            return None
        kernel = self.pick(2, 4)
        weights, bias = self.weights(x, self.pick(4, 16), x.channels, kernel, kernel)
        options = {"strides": [2, 2], "pads": [kernel // 2 - 1] * 4}
        return self.node("ConvTranspose", x, weights.swapaxes(0, 1), self.optional(bias), **options)

    def activation(self, x):
        names = "Relu Relu Relu LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Gelu Elu PRelu SiLU"
        name = self.pick(*names.split())
        if name == "SiLU":
            return self.node("Mul", x, self.node("Sigmoid", x))
        if name == "PRelu":
            return self.node(name, x, self.by_channel(x, self.rng.uniform(0, 0.5, x.channels)))
        return self.node(name, x)

    def by_channel(self, x, values):
        return values.reshape(-1, *[1] * (x.rank - 1 - x.channel_axis))

    def by_constant(self, x):
        constant = self.pick(self.by_channel(x, self.gains(x.channels)), self.rng.uniform(0.5, 2))
        operator = self.pick("Add", "Sub", "Mul", "Div")
        if operator != "Div" and self.chance(0.3):
            return self.node(operator, constant, x)
        return self.node(operator, x, constant)

    def combine(self, x):
        other = self.pick(*(tensor for tensor in self.tensors if tensor.shape == x.shape))
        # A tensor less itself is only rounding noise.
        operator = self.pick(
            "Add", "Add", "Add", "Mul", "Mul", "Add" if other is x else "Sub", "Max"
        )
        return self.node(operator, *self.pick((x, other), (other, x)))

    def residual(self, x):
        branch = self.layer(x, x.channels, keeps_size=True)
        return self.node("Add", *self.pick((x, branch), (branch, x)))

    def gate(self, x):
        if x.rank != 4:
            return None
        squeezed = self.layer(self.node("GlobalAveragePool", x), x.channels)
        return self.node("Mul", x, self.node("Sigmoid", squeezed))

    def attend(self, x):
        if x.rank != 3:
            return None
        keys = self.node("Transpose", self.layer(x, x.channels), perm=[0, 2, 1])
        scores = self.node("MatMul", x, keys)
        scores = self.node("Div", scores, scores.sample.std() + 1e-3)
        return self.node("MatMul", self.node("Softmax", scores), x)

    def inner_axis(self, x):
        """Mostly the channels, and sometimes counted from the end."""
        axis = x.channel_axis if self.chance(0.7) else int(self.rng.integers(1, x.rank))
        return axis - x.rank if self.chance(0.3) else axis

    def concat(self, x):
        axis = self.inner_axis(x)
        rest = np.delete(x.shape, axis).tolist()
        alike = [t for t in self.tensors if t.rank == x.rank]
        fitting = [t for t in alike if np.delete(t.shape, axis).tolist() == rest]
        parts = [self.pick(*fitting) for _ in range(self.pick(1, 1, 2))]
        parts.insert(self.rng.integers(len(parts) + 1), x)
        if sum(part.sample.size for part in parts) > _MOST_VALUES:
            return None
        return self.node("Concat", *parts, axis=axis)

    def split(self, x):
        axis = self.inner_axis(x)
        if x.shape[axis] < 2:
            return None
        if self.chance():
            parts = self.nodes("Split", x, _ABSENT, outputs=2, axis=axis, num_outputs=2)
        else:
            first = self.rng.integers(1, x.shape[axis])
            sizes = self.integers([first, x.shape[axis] - first])
            parts = self.nodes("Split", x, sizes, outputs=2, axis=axis)
        return self.pick(*parts)

    def slice(self, x):
        axis, step, end = self.inner_axis(x), self.pick(1, 1, 2), self.pick(-1, 2**31 - 1)
        if x.shape[axis] < 4:
            return None
        start = self.pick(0, 1, x.shape[axis] // 2)
        bounds, axes = np.array([[start], [end], [step]]), self.integers([axis])
        if self.chance(0.3):
            bounds, axes = np.tile([[0], [2**31 - 1], [1]], x.rank), _ABSENT
            bounds[:, axis] = start, end, step
        steps = self.optional(bounds[2]) if step == 1 else bounds[2]
        return self.node("Slice", x, bounds[0], bounds[1], axes, steps)

    def resize(self, x):
        if x.rank != 4 or x.sample.size * 4 > _MOST_VALUES:
            return None
        modes = self.pick(
            {"mode": "nearest", "coordinate_transformation_mode": "asymmetric"}
            | {"nearest_mode": "floor"},
            {"mode": "nearest"},
            {"mode": "linear"},
            {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        )
        if self.chance():
            return self.node("Resize", x, _ABSENT, np.array([1.0, 1, 2, 2]), _ABSENT, **modes)
        sizes = self.integers(self.pick(*(t.shape[2:] for t in self.tensors if t.rank == 4)))
        if x.channels * sizes.prod() > _MOST_VALUES:
            return None
        return self.node("Resize", x, _ABSENT, _ABSENT, sizes, axes=[2, 3], **modes)

    def pad(self, x):
        mode = self.pick("constant", "constant", "edge", "reflect")
        axes = [2, 3] if x.rank == 4 and self.chance(0.8) else [self.inner_axis(x)]
        if min(x.shape[axis] for axis in axes) < 3:
            return None
        margins = self.rng.integers(0, 3, (2, len(axes)))
        value = self.optional(self.pick(0.0, 0.5))
        if self.chance():
            return self.node("Pad", x, margins.ravel(), value, self.integers(axes), mode=mode)
        pads = np.zeros((2, x.rank), np.int64)
        pads[:, axes] = margins
        return self.node("Pad", x, pads.ravel(), value, _ABSENT, mode=mode)

    def clip(self, x):
        return self.node("Clip", x, self.optional(self.pick(0.0, -1.0)), self.optional(6.0))

    def pool(self, x):
        if x.rank == 2 or min(x.shape[2:]) < 3:
            return None
        operator, axes, kernel = self.pick("MaxPool", "AveragePool"), x.rank - 2, self.pick(2, 3)
        options = {"kernel_shape": [kernel] * axes, "strides": [self.pick(1, 2)] * axes}
        options |= self.pick({"pads": [(kernel - 1) // 2] * 2 * axes}, {"ceil_mode": 1})
        if operator == "AveragePool":
            options["count_include_pad"] = self.pick(0, 1)
        return self.node(operator, x, **options)

    def reduce(self, x):
        if x.rank == 2:
            return None
        if self.chance(0.4):
            return self.node(self.pick("GlobalAveragePool", "GlobalMaxPool"), x)
        axes = self.pick([2, 3], [-1, -2], [2]) if x.rank == 4 else self.pick([1], [-1])
        operator = self.pick("ReduceMean", "ReduceMean", "ReduceMax", "ReduceSum")
        return self.node(operator, x, self.integers(axes), keepdims=self.pick(0, 1))

    def norm(self, x):
        kind, channels = self.pick("Batch", "Layer", "Layer", "Instance", "Group"), x.shape[1]
        if kind == "Layer":
            gain = self.gains(x.shape[-1])
            shift = self.optional(gain * self.rng.normal(0, 0.3, len(gain)))
            return self.node("LayerNormalization", x, gain, shift) if len(gain) > 3 else None
        gain = self.gains(channels)
        affine = gain, gain * self.rng.normal(0, 0.3, channels)
        if kind == "Batch":
            variance = np.full(channels, x.sample.var() + 1e-3)
            return self.node("BatchNormalization", x, *affine, np.zeros(channels), variance)
        if x.rank == 2 or np.prod(x.shape[2:]) < 8:
            return None
        if kind == "Instance":
            return self.node("InstanceNormalization", x, *affine)
        return self.node("GroupNormalization", x, *affine, num_groups=2 - channels % 2)

    def softmax(self, x):
        return self.node(self.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=self.inner_axis(x))

    def reshape(self, x):
        if x.rank == 2:
            return self.node("Unsqueeze", x, self.integers(self.pick([1], [2, 3])))
        if x.sample.size <= 2048 and self.chance(0.3):
            return self.node("Flatten", x)
        if x.rank == 3:
            return self.node("Unsqueeze", x, self.integers([self.pick(1, 2, 3)]))
        if x.channels % 4 == 0 and self.chance(0.3):
            return self.node("DepthToSpace", x, blocksize=2, mode=self.pick("CRD", "DCR"))
        if x.channels % 2 == 0 and self.chance(0.3):
            halves = self.g.constant([-1, 2, x.channels // 2, *x.shape[2:]], "int64")
            shuffled = self.g("Transpose", self.g("Reshape", x.name, halves), perm=[0, 2, 1, 3, 4])
            sample = x.sample.reshape(2, x.channels // 2, -1).swapaxes(0, 1)
            return self.node("Reshape", Tensor(shuffled, sample), self.integers([-1, *x.shape[1:]]))
        return self.node("Reshape", x, self.integers([0, x.channels, -1]))

    def transpose(self, x):
        if x.rank == 2:
            return None
        order = [0, 2, 1] if x.rank == 3 else self.pick([0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2])
        return self.node("Transpose", x, perm=order)
