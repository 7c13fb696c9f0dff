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
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.sensitivity.noise_sources import (
    Lookup,
    NoiseSource,
    Stored,
    noise_sources,
    with_noise_inputs,
)
from bitsweep.quantize.sensitivity.output_parts import OutputParts, energy
from bitsweep.quantize.state import Plan, Widths
from bitsweep.tasks.padding import padding_zeroed, real_positions
from bitsweep.tasks.table import used_outputs

_MULTIPLY_ADDS, _RUNS = 4e11, 512
"""What one set of widths may cost: the whole model runs once for every stretch and input."""
_FEWEST_INPUTS, _MOST_INPUTS = 2, 16
_FEWEST_STRETCHES, _MOST_STRETCHES = 32, 256
_TINY = np.finfo(float).tiny

_Values = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Noise:
    """Noise energy over signal energy: where it is made, and at the outputs that the task uses.

    The latter is an estimate if it was `traced_with` other sources. `multiply_adds` are a layer's.
    """

    own: float
    at_output: float
    inputs: int
    traced_with: int = 0
    multiply_adds: int = 0


def measure_noise(
    plan: Plan, options: Sequence[Widths], inputs: Inputs, threads: int, effort: int = 1
) -> list[dict[str, Noise]]:
    """For each option, by the keys of `noise_sources`. `effort` multiplies the number of inputs."""
    by_key = noise_sources(plan)
    sources, entries = list(by_key.values()), [value.name for value in plan.model.graph.input]
    roundings = [_Rounding(plan, sources, widths, threads) for widths in options]
    model, noise_inputs = with_noise_inputs(plan, sources, used_outputs(inputs.model))
    disturbed = OnnxRuntime(model, threads, spins=not plan.is_large)
    stretches = _stretches(len(sources), plan.is_large)
    needed = [*entries, *(name for rounding in roundings for name in rounding.needed)]
    own, signal = np.zeros((len(options), len(sources))), np.zeros(len(sources))
    at_output: Any = 0.0
    parts, done = OutputParts(), 0

    def outputs(
        arrays: list[np.ndarray], noise: _Values, real: np.ndarray | None
    ) -> list[np.ndarray]:
        names = (value.name for value in model.graph.output)
        named = dict(zip(names, disturbed.run(arrays, noise), strict=True))
        return padding_zeroed(inputs.model, named, real)

    for values in observe(plan.model, needed, inputs, threads, "inputs traced"):
        arrays = [values[name] for name in entries]
        batch = inputs.model.batch_near(1)
        indices = [min(done * batch + row, len(inputs) - 1) for row in range(batch)]
        real = real_positions(inputs, indices, arrays)
        parts.add(outputs(arrays, {}, real))
        signal += [energy(values[source.output]) for source in sources]
        changes = np.zeros((len(options), len(stretches), len(parts)))
        for option, rounding in enumerate(roundings):
            errors = list(rounding.errors(values))
            own[option] += [energy(error) for error in errors]
            for index, stretch in enumerate(stretches):
                if any(error.any() for error in errors[stretch]):
                    added = dict(zip(noise_inputs[stretch], errors[stretch], strict=True))
                    changes[option, index] = parts.changes(outputs(arrays, added, real))
        at_output, done = at_output + changes, done + 1
        work = [_multiply_adds(source, values) for source in sources]
        if done >= effort * _affordable_inputs(sum(work), len(plan.layers), len(stretches)):
            break
    return [
        {
            key: Noise(made, reaching, done, others, size)
            for key, (made, reaching, others), size in zip(
                by_key, _shared_out(*ratios, stretches), work, strict=True
            )
        }
        for ratios in zip(own / np.maximum(signal, _TINY), parts.ratio(at_output), strict=True)
    ]


def _stretches(sources: int, is_large: bool) -> list[slice]:
    """Neighbours that are traced in one run. A run for each would cost the square of the depth."""
    affordable = 0 if is_large else _MOST_STRETCHES**2 // sources
    count = min(sources, max(affordable, _FEWEST_STRETCHES))
    return [slice(i * sources // count, (i + 1) * sources // count) for i in range(count)]


def _multiply_adds(source: NoiseSource, values: _Values) -> int:
    return values[source.output].size * source.columns if isinstance(source, Layer) else 0


def _affordable_inputs(work: int, layers: int, stretches: int) -> float:
    affordable = min(_MULTIPLY_ADDS // max(work * stretches, 1), ceil(_RUNS / stretches))
    is_deep = stretches < layers
    return _FEWEST_INPUTS if is_deep else min(max(affordable, _FEWEST_INPUTS), _MOST_INPUTS)


def _shared_out(
    own: np.ndarray, at_output: np.ndarray, stretches: Sequence[slice]
) -> Iterator[tuple[float, float, int]]:
    """A stretch's noise at the outputs goes to its sources in the proportion of their own."""
    for part, total in zip(stretches, at_output, strict=True):
        made = own[part]
        for ratio, share in zip(made, made / max(made.sum(), _TINY), strict=True):
            yield float(ratio), float(share * total), len(made) - 1


class _Rounding:
    """Every source's error at one set of widths, given the float model's `needed` tensors."""

    def __init__(
        self, plan: Plan, sources: Sequence[NoiseSource], widths: Widths, threads: int
    ) -> None:
        self._plan, self._sources, self._widths = plan, sources, widths
        self._stored = stored = plan.activations(widths)
        self._threads = threads
        rounding = {x for x in plan.layers if widths[x.name].weights or x.source in stored}
        steps = steps_of(plan.model.graph.node, rounding)
        blocks = cut(steps, starts_by_size(plan.model, steps), ())
        self._groups = [tuple(block.layers) for block in blocks if block.layers]
        # Only one block's weights are open at a time.
        self._opened: dict[Sequence[Layer], tuple[OnnxRuntime, list[str]]] = {}
        if self._groups:
            self._open(self._groups[0])
        constants = GraphIndex(plan.model.graph).constants
        operands = (x for layer in rounding for x in layer.node.input if x and x not in constants)
        ids = (source.ids for source in sources if isinstance(source, Lookup))
        self.needed = [*operands, *ids, *(source.output for source in sources)]

    def _open(self, layers: Sequence[Layer]) -> tuple[OnnxRuntime, list[str]]:
        if layers not in self._opened:
            self._opened.clear()
            model, operands = self._plan.alone(layers, self._widths, self._stored)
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
        if not (width := self._plan.table_width(source.name, self._widths)).weights:
            return None
        rows = self._plan.quantized_table(source.table, width).only(values[source.ids].ravel())
        return rows.real().reshape(values[source.output].shape)
