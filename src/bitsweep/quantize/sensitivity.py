"""How much noise each rounding makes when it is the only one, and how much reaches the output."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import GraphIndex
from bitsweep.quantize.calibration import observe
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.noise_sources import (
    Lookup,
    NoiseSource,
    Stored,
    noise_sources,
    with_noise_inputs,
)
from bitsweep.quantize.plan import Plan, Widths
from bitsweep.support.tables import write_table

_MULTIPLY_ADDS, _RUNS = 4e11, 512
"""What one set of widths may cost: the whole model runs once for every stretch and input."""
_FEWEST_INPUTS, _MOST_INPUTS = 2, 16
_FEWEST_STRETCHES, _MOST_STRETCHES = 32, 256
_TINY = np.finfo(float).tiny
_COLUMNS = (
    *("layer", "operator", "weights", "weight_bits", "activation_bits"),
    *("snr_db", "output_snr_db", "sensitivity", "inputs", "known_as", "traced_with"),
)

_Values = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Noise:
    """Noise energy over signal energy: where it is made, and at the model's outputs.

    The latter is an estimate if it was `traced_with` other sources.
    """

    own: float
    at_output: float
    inputs: int
    traced_with: int = 0


def measure_noise(
    plan: Plan, options: Sequence[Widths], inputs: Inputs, threads: int, effort: int = 1
) -> list[dict[str, Noise]]:
    """For each option, by the keys of `noise_sources`. `effort` multiplies the number of inputs."""
    by_key = noise_sources(plan)
    sources, entries = list(by_key.values()), [value.name for value in plan.model.graph.input]
    roundings = [_Rounding(plan, sources, widths, threads) for widths in options]
    model, noise_inputs = with_noise_inputs(plan, sources)
    disturbed = OnnxRuntime(model.SerializeToString(), threads)
    stretches = _stretches(len(sources))
    own = np.zeros((len(options), len(sources)))
    at_output = np.zeros((len(options), len(stretches)))
    signal, output_signal, done = np.zeros(len(sources)), 0.0, 0
    for values in observe(
        plan.model, [*roundings[0].needed, *entries], inputs, threads, "inputs traced"
    ):
        arrays = [values[name] for name in entries]
        clean = disturbed.run(arrays)
        signal += [_energy(values[source.output]) for source in sources]
        output_signal += sum(map(_energy, clean))
        for option, rounding in enumerate(roundings):
            errors = list(rounding.errors(values))
            own[option] += [_energy(error) for error in errors]
            for index, part in enumerate(stretches):
                added = dict(zip(noise_inputs[part], errors[part], strict=True))
                at_output[option, index] += sum(map(_change, disturbed.run(arrays, added), clean))
        done += 1
        if done >= effort * _affordable_inputs(plan.layers, values, len(stretches)):
            break
    own, at_output = own / np.maximum(signal, _TINY), at_output / max(output_signal, _TINY)
    return [
        dict(zip(by_key, _shared_out(*ratios, stretches, done), strict=True))
        for ratios in zip(own, at_output, strict=True)
    ]


def _stretches(sources: int) -> list[slice]:
    """Neighbours that are traced in one run. A run for each would cost the square of the depth."""
    count = min(sources, max(_MOST_STRETCHES**2 // sources, _FEWEST_STRETCHES))
    return [slice(i * sources // count, (i + 1) * sources // count) for i in range(count)]


def _affordable_inputs(layers: Sequence[Layer], values: _Values, stretches: int) -> float:
    work = sum(values[layer.output].size * layer.rows[0].size for layer in layers)
    affordable = min(_MULTIPLY_ADDS // max(work * stretches, 1), ceil(_RUNS / stretches))
    is_deep = stretches < len(layers)
    return _FEWEST_INPUTS if is_deep else min(max(affordable, _FEWEST_INPUTS), _MOST_INPUTS)


def _shared_out(
    own: np.ndarray, at_output: np.ndarray, stretches: Sequence[slice], inputs: int
) -> Iterator[Noise]:
    """A stretch's noise at the outputs goes to its sources in the proportion of their own."""
    for part, total in zip(stretches, at_output, strict=True):
        made = own[part]
        for ratio, share in zip(made, made / max(made.sum(), _TINY), strict=True):
            yield Noise(float(ratio), float(share * total), inputs, len(made) - 1)


class _Rounding:
    """Every source's error at one set of widths, given the float model's `needed` tensors."""

    def __init__(
        self, plan: Plan, sources: Sequence[NoiseSource], widths: Widths, threads: int
    ) -> None:
        model, self._operands = plan.alone(plan.layers, widths)
        self._layers = OnnxRuntime(model.SerializeToString(), threads, optimize=False, spins=False)
        self._plan, self._sources, self._stored = plan, sources, plan.activations(widths)
        ids = (source.ids for source in sources if isinstance(source, Lookup))
        self.needed = [*self._operands, *ids, *(source.output for source in sources)]

    def errors(self, values: _Values) -> Iterator[np.ndarray]:
        products = iter(self._layers.run([values[name] for name in self._operands]))
        for source in self._sources:
            exact = values[source.output]
            if isinstance(source, Layer):
                rounded = next(products)
            elif isinstance(source, Stored):
                rounded = self._stored[source.name].rounded(exact)
            else:
                rows = self._plan.quantized_table(source.table).only(values[source.ids].ravel())
                rounded = rows.real().reshape(exact.shape)
            yield np.asarray(rounded - exact, np.float32)


def _energy(array: np.ndarray) -> float:
    return float(np.square(array[np.isfinite(array)], dtype=float).sum())


def _change(noisy: np.ndarray, clean: np.ndarray) -> float:
    """An output whose length depends on the values is all noise if that length changes."""
    if noisy.shape != clean.shape:
        return max(_energy(noisy), _energy(clean))
    return _energy(np.asarray(np.subtract(noisy, clean, dtype=float)))


def _decibels(ratio: float) -> float | None:
    return float(-10 * np.log10(ratio)) if ratio > 0 else None


def write_layer_table(plan: Plan, widths: Widths, noises: Mapping[str, Noise], path: Path) -> None:
    """The layers come first, and then the other tensors that are rounded."""
    stored, constants = plan.activations(widths), GraphIndex(plan.model.graph).constants
    layers = {layer.name: layer for layer in plan.layers}
    order = {name: index for index, name in enumerate(layers)}

    def describe(source: NoiseSource) -> tuple[list[object], str]:
        if isinstance(source, Layer):
            width = widths[source.name]
            bits = stored[source.source].bits if stored else width.activations or 32
            return [source.node.op_type, source.rows.size, width.weights, bits], source.known_as
        if isinstance(source, Lookup):
            count = int(np.prod(constants[source.table].dims))
            return ["Gather", count, plan.table_bits, 32], f"embedding table {source.table}"
        operators = "+".join(dict.fromkeys(node.op_type for node in source.readers))
        owner = layers[min(plan.placement.owners[source.name], key=order.__getitem__)]
        label = f"input of {operators} at {owner.known_as}"
        return [operators, 0, None, stored[source.name].bits], label

    rows, total = [], sum(noise.at_output for noise in noises.values())
    sources = {**layers, **noise_sources(plan)}
    for key in (key for key in sources if key in noises):
        noise, (cells, known_as) = noises[key], describe(sources[key])
        share = 100 * noise.at_output / total if total else None
        figures = [_decibels(noise.own), _decibels(noise.at_output), share, noise.inputs]
        rows.append([sources[key].name, *cells, *figures, known_as, noise.traced_with])
    write_table(path, _COLUMNS, rows)
