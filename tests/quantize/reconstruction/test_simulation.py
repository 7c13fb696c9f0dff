"""What is learned on must be what the file defines. ONNX Runtime is the reference."""

import itertools
import time

import numpy as np
import onnx
import pytest
import torch

from bitsweep.quantize.layers import find_layers
from bitsweep.quantize.methods.reconstruction.blocks import Network
from bitsweep.quantize.methods.reconstruction.descent import descend
from bitsweep.quantize.methods.reconstruction.loss import Loss, channel_importance
from bitsweep.quantize.methods.reconstruction.simulation import QuantizedSimulation, Simulation
from bitsweep.quantize.state import QuantizerState
from bitsweep.support.numerics import relative_error
from helpers.data import export, inputs_for
from helpers.graphs import Builder, attention, reference, residual_network, text_network
from helpers.precisions import bundled

CPU = torch.device("cpu")


def mobile_network():
    """Two inverted residuals, the second with a shortcut and a gate, and then upsampling."""
    rng, g = np.random.default_rng(0), Builder()

    def conv(x, inputs, outputs, size=1, group=1, **more):
        weights = rng.normal(
            0, (2 * group / inputs) ** 0.5 / size, (outputs, inputs // group, size, size)
        )
        return g("Conv", x, weights, rng.normal(0, 0.1, outputs), group=group, **more)

    def widened(x, stride):
        x = g("Clip", conv(x, 8, 32), 0, 6)
        return g("HardSwish", conv(x, 32, 32, 3, 32, auto_pad="SAME_UPPER", strides=[stride] * 2))

    x = conv(widened(conv(g.input([1, 5, 12, 12]), 5, 8), 2), 32, 8)
    wide = widened(x, 1)
    gate = g("Sigmoid", conv(g("Relu", conv(g("GlobalAveragePool", wide), 32, 8)), 8, 32))
    x = g("Add", x, conv(g("Mul", wide, gate), 32, 8))
    return g.model(
        g("ConvTranspose", x, rng.normal(size=(8, 6, 3, 3)), strides=[2, 2], pads=[1] * 4)
    )


def ends_of(simulation, samples):
    network = simulation.network
    values = {
        name: torch.tensor(np.stack(x)) for name, *x in zip(network.inputs, *samples, strict=True)
    }
    for block in network.blocks:
        values |= simulation.run(block, values)
    return [values[name] for name in network.ends]


def in_onnx_runtime(model, names, samples):
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return list(map(np.stack, zip(*(reference(model, *each) for each in samples), strict=True)))


ASYMMETRIC = {"bits": 3, "symmetric": False, "rounding": "reconstructed"}
GROUPED = {"bits": 4, "group_size": 16, "rounding": "reconstructed"}


@pytest.mark.parametrize(
    ("source", "precision"),
    [
        (residual_network, bundled("w2a2-r")),
        (residual_network, bundled("w4a4", weights=ASYMMETRIC)),
        (mobile_network, bundled("w4a4-r")),
        (attention, bundled("w3a3-r", first_and_last_bits=None)),
        (text_network, bundled("w4g32", weights=GROUPED)),
    ],
)
def test_moved_parameters_give_a_file_that_computes_the_same(tmp_path, source, precision):
    path, info = export(source(), tmp_path)
    inputs = inputs_for(info, "calibration", count=8, pooled=True)
    state = QuantizerState(onnx.load(path), inputs, precision, 1)
    samples = list(map(inputs.sample, range(3)))
    network, widths = Network(state.model, state.layers, samples[0], 1, CPU), state.configs()
    simulation = QuantizedSimulation(
        network, state, widths, state.parameters(widths), network.blocks
    )
    before = ends_of(simulation, samples)
    torch.manual_seed(0)
    for layer in simulation.layers.values():
        layer.shift.normal_(0, 0.1)
        layer.change.normal_(0, 0.1 * layer.has_scales)
        if layer.has_codes:
            layer.codes += 0.3 * torch.randn_like(layer.codes)
            layer.keep_on_grid()
    for step in simulation.steps.values():
        step.change.normal_(0, 0.1)
    got = [each.numpy() for each in ends_of(simulation, samples)]
    assert relative_error(got, [each.numpy() for each in before]) > 0.1
    defined = in_onnx_runtime(state.written(simulation.result()), network.ends, samples)
    assert relative_error(got, defined) < 0.02


def test_descent_moves_integers_scales_and_steps_and_lowers_the_error(tmp_path, monkeypatch):
    path, info = export(residual_network(size=(16, 16), classes=10), tmp_path)
    inputs = inputs_for(info, "calibration", count=8, pooled=True)
    precision = bundled("w3a3-r", weights={"bits": 3, "range": "minmax"})
    state = QuantizerState(onnx.load(path), inputs, precision, 1)
    samples = list(map(inputs.sample, range(8)))
    network, start = (
        Network(state.model, state.layers, samples[0], 1, CPU),
        state.parameters(state.configs()),
    )
    simulation = QuantizedSimulation(network, state, state.configs(), start, network.blocks)
    (aim,) = ends_of(Simulation(network), samples)

    def loss():
        return (ends_of(simulation, samples)[0] - aim).square().mean()

    before = loss().item()
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    assert 50 < descend(simulation, loss, 160) <= 80 and loss().item() < before / 4
    inner, end = state.layers[2], simulation.result()
    old, new = (each.layers[inner.name].weights for each in (start, end))
    assert 0.02 < np.mean(old.values != new.values) < 0.5 and (old.scale != new.scale).any()
    assert start.activations[inner.source].scale != end.activations[inner.source].scale


def test_a_channel_counts_by_the_square_of_what_it_does_to_the_ends():
    g = Builder()
    first = g("Conv", g.input([1, 3, 20, 20]), np.eye(3).reshape(3, 3, 1, 1))
    wider = g("Conv", first, np.eye(9, 3).reshape(9, 3, 1, 1) * np.reshape([3, 1, 0], (3, 1, 1)))
    samples = torch.randn(16, 1, 3, 20, 20)
    model = g.model(wider)
    network = Network(model, find_layers(model.graph), [samples[0].numpy()], 1, CPU)
    found = channel_importance(network, [{"input0": samples}])[first].ravel()
    np.testing.assert_allclose(found, np.array([9, 1, 0]) * 3 / 10 + 0.1, rtol=0.1)


@pytest.mark.parametrize("common", [0, 3])
def test_a_shift_of_all_the_logits_counts_by_how_much_they_move_together(common):
    g = Builder()
    model = g.model(end := g("MatMul", g.input([1, 50]), np.eye(50)))
    network = Network(model, find_layers(model.graph), [np.ones((1, 50), "f4")], 1, CPU)
    torch.manual_seed(0)
    aim = torch.randn(2000, 1, 50) + common * torch.randn(2000, 1, 1)
    loss, signs = Loss(network, *network.blocks, {}, {end: aim}), (-1) ** torch.arange(50)
    shifted, scattered = (loss({end: aim + each}, {end: aim}) for each in (1, signs))
    assert float(shifted / scattered) == pytest.approx(1 / (1 + 50 * common**2), rel=0.1)


def layers_by_block(model):
    sample = [
        np.ones([d.dim_value or 1 for d in model.graph.input[0].type.tensor_type.shape.dim], "f4")
    ]
    network = Network(model, find_layers(model.graph), sample, 1, CPU)
    return [len(block.layers) for block in network.blocks]


def test_a_block_is_a_residual_branch_with_its_shortcut_or_runs_to_a_bottleneck():
    assert layers_by_block(residual_network()) == [1, 2, 2, 1]
    assert layers_by_block(mobile_network()) == [1, 3, 5, 1]
    assert layers_by_block(attention()) == [3, 1]


def whole(g, *values):
    return g.constant(values, "int64")


BETWEEN = {
    "max pool": lambda g, x: g("MaxPool", x, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    "mean pool": lambda g, x: g("AveragePool", x, kernel_shape=[3, 3], pads=[1, 0, 1, 2]),
    "slice": lambda g, x: g("Slice", x, whole(g, 5), whole(g, 0), whole(g, 3), whole(g, -2)),
    "pad": lambda g, x: g("Pad", x, whole(g, 0, 0, 1, 2, 0, 0, 0, 1), mode="reflect"),
    "nearest": lambda g, x: g("Resize", x, "", [1, 1, 2, 1.5]),
    "bilinear": lambda g, x: g("Resize", x, "", [1, 1, 2, 2], mode="linear"),
    "instance norm": lambda g, x: g("InstanceNormalization", x, [1, 2, 3, 4], [0, 1, 0, 1]),
    "batch norm": lambda g, x: g("BatchNormalization", x, *np.arange(1, 17).reshape(4, 4)),
    "gelu": lambda g, x: g("Gelu", x, approximate="tanh"),
    "mean": lambda g, x: g("Sub", x, g("ReduceMean", x, whole(g, 1))),
    "dilated": lambda g, x: g(
        "Conv", x, np.ones((4, 2, 2, 3)), group=2, dilations=[2, 1], pads=[0, 2, 1, 0]
    ),
}
WITHOUT_GRADIENT = {
    "cubic": lambda g, x: g("Resize", x, "", [1, 1, 2, 2], mode="cubic"),
    "pad with ones": lambda g, x: g("Pad", x, whole(g, 0, 0, 1, 2, 0, 0, 0, 1), 1.0),
    "unknown": lambda g, x: g("Softsign", x),
}


@pytest.mark.parametrize("name", [*BETWEEN, *WITHOUT_GRADIENT])
def test_an_operator_passes_gradients_only_if_torch_computes_the_same(name):
    rng, g = np.random.default_rng(0), Builder()
    x = g("Conv", g.input([1, 3, 8, 6]), rng.normal(size=(4, 3, 1, 1)))
    model = g.model(
        g("Conv", (BETWEEN | WITHOUT_GRADIENT)[name](g, x), rng.normal(size=(2, 4, 1, 1)))
    )
    first, *samples = rng.normal(size=(3, 1, 1, 3, 8, 6)).astype(np.float32)
    network = Network(model, find_layers(model.graph), first, 1, CPU)
    assert all(step.form for x in network.blocks for step in x.steps) == (name in BETWEEN)
    got = [each.numpy() for each in ends_of(Simulation(network), samples)]
    assert relative_error(got, in_onnx_runtime(model, network.ends, samples)) < 1e-5
