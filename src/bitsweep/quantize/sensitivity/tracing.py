"""How much noise each rounding makes when it is the only one, and how much reaches the output."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from bitsweep.data.inputs import Inputs
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import GraphIndex
from bitsweep.quantize.activations.calibration import observe
from bitsweep.quantize.activations.walk import cut, starts_by_size, steps_of
from bitsweep.quantize.bit_config import BitConfigs
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.sensitivity.noise_sources import (
    Lookup,
    NoiseSource,
    Stored,
    noise_sources,
    with_noise_inputs,
)
from bitsweep.quantize.sensitivity.output_parts import OutputParts, energy
from bitsweep.quantize.state import QuantizerState
from bitsweep.tasks.padding import padding_zeroed, real_positions
from bitsweep.tasks.table import used_outputs

_MULTIPLY_ADDS, _RUNS = 4e11, 512
"""What one set of bit configs may cost: the whole model runs once for every segment and input."""
_FEWEST_INPUTS, _MOST_INPUTS = 2, 16
_FEWEST_SEGMENTS, _MOST_SEGMENTS = 32, 256
_TINY = np.finfo(float).tiny

_Values = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Noise:
    """Noise energy over signal energy: where it is made, and at the outputs that the task uses.

    The latter is an estimate if it was `traced_with` other sources. `multiply_adds` are a layer's.
    """

    local: float
    at_output: float
    inputs: int
    traced_with: int = 0
    multiply_adds: int = 0


def measure_noise(
    state: QuantizerState,
    options: Sequence[BitConfigs],
    inputs: Inputs,
    threads: int,
    effort: int = 1,
) -> list[dict[str, Noise]]:
    """For each option, by the keys of `noise_sources`. `effort` multiplies the number of inputs."""
    by_key = noise_sources(state)
    sources, entries = list(by_key.values()), [value.name for value in state.model.graph.input]
    roundings = [_Rounding(state, sources, configs, threads) for configs in options]
    model, noise_inputs = with_noise_inputs(state, sources, used_outputs(inputs.model))
    disturbed = OnnxRuntime(model, threads, spins=not state.is_large)
    segments = _segments(len(sources), state.is_large)
    needed = [*entries, *(name for rounding in roundings for name in rounding.needed)]
    local, signal = np.zeros((len(options), len(sources))), np.zeros(len(sources))
    at_output: Any = 0.0
    parts, done = OutputParts(), 0

    def outputs(
        arrays: list[np.ndarray], noise: _Values, real: np.ndarray | None
    ) -> list[np.ndarray]:
        names = (value.name for value in model.graph.output)
        named = dict(zip(names, disturbed.run(arrays, noise), strict=True))
        return padding_zeroed(inputs.model, named, real)

    for values in observe(state.model, needed, inputs, threads, "inputs traced"):
        arrays = [values[name] for name in entries]
        batch = inputs.model.batch_near(1)
        indices = [min(done * batch + row, len(inputs) - 1) for row in range(batch)]
        real = real_positions(inputs, indices, arrays)
        parts.add(outputs(arrays, {}, real))
        signal += [energy(values[source.output]) for source in sources]
        changes = np.zeros((len(options), len(segments), len(parts)))
        for option, rounding in enumerate(roundings):
            errors = list(rounding.errors(values))
            local[option] += [energy(error) for error in errors]
            for index, segment in enumerate(segments):
                if any(error.any() for error in errors[segment]):
                    added = dict(zip(noise_inputs[segment], errors[segment], strict=True))
                    changes[option, index] = parts.changes(outputs(arrays, added, real))
        at_output, done = at_output + changes, done + 1
        work = [_multiply_adds(source, values) for source in sources]
        if done >= effort * _affordable_inputs(sum(work), len(state.layers), len(segments)):
            break
    return [
        {
            key: Noise(made, reaching, done, others, size)
            for key, (made, reaching, others), size in zip(
                by_key, _shared_out(*ratios, segments), work, strict=True
            )
        }
        for ratios in zip(local / np.maximum(signal, _TINY), parts.ratio(at_output), strict=True)
    ]


def _segments(sources: int, is_large: bool) -> list[slice]:
    """Neighbours that are traced in one run. A run for each would cost the square of the depth."""
    affordable = 0 if is_large else _MOST_SEGMENTS**2 // sources
    count = min(sources, max(affordable, _FEWEST_SEGMENTS))
    return [slice(i * sources // count, (i + 1) * sources // count) for i in range(count)]


def _multiply_adds(source: NoiseSource, values: _Values) -> int:
    return values[source.output].size * source.columns if isinstance(source, Layer) else 0


def _affordable_inputs(work: int, layers: int, segments: int) -> float:
    affordable = min(_MULTIPLY_ADDS // max(work * segments, 1), ceil(_RUNS / segments))
    is_deep = segments < layers
    return _FEWEST_INPUTS if is_deep else min(max(affordable, _FEWEST_INPUTS), _MOST_INPUTS)


def _shared_out(
    local: np.ndarray, at_output: np.ndarray, segments: Sequence[slice]
) -> Iterator[tuple[float, float, int]]:
    """A segment's noise at the outputs goes to its sources in the proportion of their own."""
    for part, total in zip(segments, at_output, strict=True):
        made = local[part]
        for ratio, share in zip(made, made / max(made.sum(), _TINY), strict=True):
            yield float(ratio), float(share * total), len(made) - 1


class _Rounding:
    """Every source's error at one set of bit configs, given the float model's `needed` tensors."""

    def __init__(
        self,
        state: QuantizerState,
        sources: Sequence[NoiseSource],
        configs: BitConfigs,
        threads: int,
    ) -> None:
        self._state, self._sources, self._configs = state, sources, configs
        self._stored = stored = state.activations(configs)
        self._threads = threads
        rounding = {x for x in state.layers if configs[x.name].weights or x.source in stored}
        steps = steps_of(state.model.graph.node, rounding)
        blocks = cut(steps, starts_by_size(state.model, steps), ())
        self._groups = [tuple(block.layers) for block in blocks if block.layers]
        # Only one block's weights are open at a time.
        self._opened: dict[Sequence[Layer], tuple[OnnxRuntime, list[str]]] = {}
        if self._groups:
            self._open(self._groups[0])
        constants = GraphIndex(state.model.graph).constants
        operands = (x for layer in rounding for x in layer.node.input if x and x not in constants)
        ids = (source.ids for source in sources if isinstance(source, Lookup))
        self.needed = [*operands, *ids, *(source.output for source in sources)]

    def _open(self, layers: Sequence[Layer]) -> tuple[OnnxRuntime, list[str]]:
        if layers not in self._opened:
            self._opened.clear()
            model, operands = self._state.alone(layers, self._configs, self._stored)
            runner = OnnxRuntime(model, self._threads, optimize=False, spins=False)
            self._opened[layers] = runner, operands
        return self._opened[layers]

    def errors(self, values: _Values) -> Iterator[np.ndarray]:
        products: dict[NoiseSource, np.ndarray] = {}
        for layers in self._groups:
            runner, operands = self._open(layers)
            results = runner.run([values[name] for name in operands])
            products.update(zip(layers, results, strict=True))
        for source in self._sources:
            exact, rounded = values[source.output], products.get(source)
            if isinstance(source, Stored) and (how := self._stored.get(source.name)):
                rounded = how.rounded(exact)
            elif isinstance(source, Lookup):
                rounded = self._looked_up(source, values)
            yield np.asarray(0 if rounded is None else rounded - exact, np.float32)

    def _looked_up(self, source: Lookup, values: _Values) -> np.ndarray | None:
        if not (config := self._state.table_config(source.name, self._configs)).weights:
            return None
        rows = self._state.quantized_table(source.table, config).only(values[source.ids].ravel())
        return rows.real().reshape(values[source.output].shape)
