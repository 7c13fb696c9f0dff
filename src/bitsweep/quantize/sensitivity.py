"""How much noise each layer makes when it alone is quantized, and how much reaches the output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from bitsweep.datasets.inputs import Inputs
from bitsweep.files import write_table
from bitsweep.models.editing import GraphEditor, copy_of
from bitsweep.quantize.calibration import observe
from bitsweep.quantize.plan import Plan, Widths
from bitsweep.runtimes.onnx_runtime import OnnxRuntime

_MULTIPLY_ADDS = 4e11
"""What one set of widths may cost: the whole model runs once for every layer and input."""
_FEWEST_INPUTS, _MOST_INPUTS = 2, 16
_SILENCE = np.zeros((), np.float32)
_COLUMNS = (
    *("layer", "operator", "weights", "weight_bits", "activation_bits"),
    *("snr_db", "output_snr_db", "sensitivity", "inputs", "known_as"),
)


@dataclass(frozen=True)
class Noise:
    """Noise energy over signal energy: at the layer's output, and at the model's."""

    own: float
    at_output: float
    inputs: int


def measure_noise(
    plan: Plan, options: Sequence[Widths], inputs: Inputs, threads: int, effort: int = 1
) -> list[dict[str, Noise]]:
    """For each of the options, by layer. `effort` multiplies the number of inputs."""
    layers, graph = plan.layers, plan.model.graph
    models = [plan.alone(layers, widths) for widths in options]
    runners = [
        OnnxRuntime(m.SerializeToString(), threads, optimize=False, spins=False) for m, _ in models
    ]
    disturbed = OnnxRuntime(_with_noise_inputs(plan).SerializeToString(), threads)
    sources, entries = models[0][1], [value.name for value in graph.input]
    names = [*sources, *entries, *(layer.output for layer in layers)]
    noise, signal, done = np.zeros((len(options), len(layers), 2)), np.zeros((len(layers), 2)), 0
    for values in observe(plan.model, names, inputs, threads, "inputs traced"):
        arrays, outputs = (
            [values[name] for name in entries],
            [values[each.output] for each in layers],
        )
        silence = [_SILENCE] * len(layers)
        clean = disturbed.run([*arrays, *silence])
        signal += [(_energy([output]), _energy(clean)) for output in outputs]
        for option, runner in enumerate(runners):
            for index, rounded in enumerate(runner.run([values[name] for name in sources])):
                error = rounded - outputs[index]
                noisy = disturbed.run([*arrays, *silence[:index], error, *silence[index + 1 :]])
                changes = [
                    np.subtract(*pair, dtype=float) for pair in zip(noisy, clean, strict=True)
                ]
                noise[option, index] += _energy([error]), _energy(changes)
        done += 1
        work = sum(y.size * layer.rows[0].size for y, layer in zip(outputs, layers, strict=True))
        affordable = _MULTIPLY_ADDS // (work * len(layers))
        if done >= effort * np.clip(affordable, _FEWEST_INPUTS, _MOST_INPUTS):
            break
    ratios = (noise / np.maximum(signal, np.finfo(float).tiny)).tolist()
    return [
        {
            layer.name: Noise(own, at_output, done)
            for layer, (own, at_output) in zip(layers, each, strict=True)
        }
        for each in ratios
    ]


def _energy(arrays: Sequence[np.ndarray]) -> float:
    return sum(float(np.square(array[np.isfinite(array)], dtype=float).sum()) for array in arrays)


def _with_noise_inputs(plan: Plan) -> onnx.ModelProto:
    """The float model, with one more input for each layer, which is added to its output."""
    model = copy_of(plan.model)
    editor = GraphEditor(model.graph)
    noises = {layer.output: editor.fresh(f"{layer.output}_noise") for layer in plan.layers}
    for node in model.graph.node:
        editor.nodes.append(node)
        if (name := node.output[0]) in noises:
            node.output[0] = editor.fresh(f"{name}_clean")
            editor.nodes.append(
                onnx.helper.make_node("Add", [node.output[0], noises[name]], [name])
            )
    for name in noises.values():
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        )
    editor.finish()
    return model


def _decibels(ratio: float) -> float | None:
    return float(-10 * np.log10(ratio)) if ratio > 0 else None


def write_layer_table(plan: Plan, widths: Widths, noises: Mapping[str, Noise], path: Path) -> None:
    rows, stored = [], plan.activations(widths)
    total = sum(noise.at_output for noise in noises.values())
    for layer in plan.layers:
        noise, width = noises[layer.name], widths[layer.name]
        bits = stored[layer.source].bits if stored else width.activations or 32
        cells = [layer.name, layer.node.op_type, layer.rows.size, width.weights, bits]
        share = 100 * noise.at_output / total if total else None
        figures = [_decibels(noise.own), _decibels(noise.at_output), share, noise.inputs]
        rows.append([*cells, *figures, layer.known_as])
    write_table(path, _COLUMNS, rows)
