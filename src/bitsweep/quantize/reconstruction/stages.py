"""Fits one block after another, and then the whole network, in the time that there is."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bitsweep.data.inputs import Inputs
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.plan import Plan, Rounded, Widths
from bitsweep.quantize.reconstruction.blocks import Block, Network
from bitsweep.quantize.reconstruction.checkpoints import Checkpoints
from bitsweep.quantize.reconstruction.descent import descend
from bitsweep.quantize.reconstruction.regression import Regression
from bitsweep.quantize.reconstruction.simulation import QuantizedSimulation, Simulation, Values
from bitsweep.quantize.reconstruction.store import BYTES_PER_VALUE, Store
from bitsweep.quantize.reconstruction.views import Views
from bitsweep.support.steplog import Progress, log, terminal

_WHOLE_SHARE, _PASSING_SHARE, _REGRESSION_SHARE = 0.35, 0.1, 0.3
"""Of the time: for the whole network, for passing samples on, and of a block's for closed forms."""
_MOST_BYTES, _MOST_VIEWS = 8e9, 8
_FEWEST_SAMPLES, _MOST_JUDGING = 16, 32
_POSITIONS, _MOST_BATCH = 800, 32
"""A step's batch multiplies each weight about so often."""
_PASSED_VALUES, _LEARNED_VALUES = 2**24, 2**27
"""The most values in all the tensors of one batch."""
_PATCHES_PER_COLUMN, _FEWEST_PATCHES = 12, 16_384
_WHOLE_PACE = 0.25
"""Of a block's rates, as all the layers then move at once."""
_TINY = 1e-30

Reader = Callable[[Sequence[int]], Values]


class Stages:
    """Each sample's tensors at the start of the next block are kept, from both models."""

    def __init__(
        self,
        plan: Plan,
        widths: Widths,
        inputs: tuple[Inputs, Inputs],
        threads: int,
        checkpoints: Checkpoints,
        clock: tuple[float, float],
    ) -> None:
        """`inputs` are the held-out and the fitting ones. `clock` has its start and its end."""
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._plan, self._widths, self._checkpoints = plan, widths, checkpoints
        self._started, self._deadline = clock
        sample = next(inputs[0].at_usual_sizes().batches())[0]
        self._network = network = Network(plan.model, plan.layers, sample, threads, self._device)
        self._floats, self._rng = Simulation(network), np.random.default_rng(0)
        self._passing = self._passing_seconds(sample)
        most = self._affordable_samples()
        self._views = Views(*inputs, network.inputs, checkpoints.folder, most)
        plain = self._views.plain
        self._count = (
            max(min(most, plain * _MOST_VIEWS), plain) if self._views.are_varied else plain
        )
        self._stores: tuple[dict[str, Store], dict[str, Store]] = {}, {}
        self._settled: set[str] = set()
        self._spreads: dict[str, float] = {}
        self._progress = Progress(len(network.blocks) + 1, "blocks reconstructed")
        log.info("%d blocks, %d samples, on the %s", len(network.blocks), self._count, self._device)

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    @torch.no_grad()
    def _passing_seconds(self, sample: Sequence[np.ndarray]) -> list[float]:
        """For each block, what it takes to run one sample through both models and to store it."""
        pairs = zip(self._network.inputs, sample, strict=True)
        values = {name: torch.tensor(x, device=self._device)[None] for name, x in pairs}
        seconds = []
        for block in self._network.blocks:
            self._floats.run(block, values)
            started = time.monotonic()
            values |= self._floats.run(block, values)
            seconds.append(2 * (time.monotonic() - started))
        return seconds

    def _affordable_samples(self) -> int:
        network, live, most = self._network, set(self._network.inputs), 0
        for index, block in enumerate(network.blocks):
            live |= {*block.outputs}
            most = max(most, 2 * BYTES_PER_VALUE * sum(map(network.sizes.__getitem__, live)))
            live &= self._read_after(index)
        room = min(_MOST_BYTES, shutil.disk_usage(self._checkpoints.folder).free / 2)
        by_time = _PASSING_SHARE * self._left() / sum(self._passing)
        return int(max(min(by_time, room / most), _FEWEST_SAMPLES))

    def _read_after(self, index: int) -> set[str]:
        return {name for block in self._network.blocks[index + 1 :] for name in block.inputs}

    def run(self, state: Rounded) -> Rounded:
        blocks, checkpoints = self._network.blocks, self._checkpoints
        if done := sum(map(checkpoints.has, range(len(blocks) + 1))):
            terminal.info("%d blocks were already reconstructed", done)
        for index in range(len(blocks) + 1):
            own = blocks[index : index + 1]
            if is_done := checkpoints.has(index):
                state = checkpoints.load(index, state)
            elif self._left() <= 0:
                terminal.warning("no time is left after %d of %d blocks", index, len(blocks))
                break
            if own and not checkpoints.has(len(blocks) - 1):
                self._pass_on(index, self._floats, 0)
            if not is_done:
                before = state
                state = self._fit_block(index, state) if own else self._fit_whole(state)
                checkpoints.save(index, before, state, time.monotonic() - self._started)
                self._progress.update(index + 1)
            if own and not checkpoints.has(len(blocks) - 1):
                self._pass_on(index, simulation := self._simulation(state, own), 1)
                self._settled.update(simulation.steps)
            for stores in self._stores:
                for name in stores.keys() - self._read_after(index):
                    del stores[name]
        return state

    def _simulation(self, state: Rounded, blocks: Sequence[Block]) -> QuantizedSimulation:
        settled = self._settled if len(blocks) == 1 else ()
        return QuantizedSimulation(self._network, self._plan, self._widths, state, blocks, settled)

    def _read(self, side: int, names: Sequence[str], indices: Sequence[int]) -> dict[str, Tensor]:
        """`side` is 0 for the float model, and 1 for the quantized one."""
        stores = self._stores[side]
        values = {
            name: stores[name].read(indices, self._device) for name in names if name in stores
        }
        return (
            values
            if len(values) == len(names)
            else values | self._views.read(indices, self._device)
        )

    def _most_batch(self, blocks: Sequence[Block], values: int) -> int:
        written = (name for block in blocks for step in block.steps for name in step.writes)
        return int(
            np.clip(values // sum(map(self._network.sizes.__getitem__, written)), 1, _MOST_BATCH)
        )

    def _batches(self, blocks: Sequence[Block], first: int, stop: int) -> Iterator[range]:
        size = self._most_batch(blocks, _PASSED_VALUES)
        return (range(start, min(start + size, stop)) for start in range(first, stop, size))

    @torch.no_grad()
    def _pass_on(self, index: int, simulation: Simulation, side: int) -> None:
        block = self._network.blocks[index]
        stores = {name: Store(self._checkpoints.folder, name) for name in block.outputs}
        for indices in self._batches([block], 0, self._count):
            for name, value in simulation.run(
                block, self._read(side, block.inputs, indices)
            ).items():
                stores[name].append(value)
        self._stores[side].update(stores)

    def _effort(self, layers: Sequence[Layer]) -> float:
        """Many weights need many steps, and many positions make each of those slow."""
        return sum(math.sqrt(x.rows.size * self._network.multiply_adds(x)) for x in layers)

    def _fit_block(self, index: int, state: Rounded) -> Rounded:
        block, later = self._network.blocks[index], self._network.blocks[index:]
        if not block.layers:
            return state
        reserved = _WHOLE_SHARE * (self._deadline - self._started)
        reserved += self._count * (sum(self._passing[index:]) - self._passing[index] / 2)
        share = self._effort(block.layers) / sum(self._effort(each.layers) for each in later)
        seconds, started = share * max(self._left() - reserved, 0), time.monotonic()

        def pairs(indices: Sequence[int]) -> tuple[Values, Values]:
            return self._read(1, block.inputs, indices), self._read(0, block.outputs, indices)

        candidates = [state]
        for layer in (x for x in block.layers if x.name in state.layers and x.has_patches):
            own = _REGRESSION_SHARE * seconds * self._effort([layer]) / self._effort(block.layers)
            if time.monotonic() < started + seconds:
                state = self._regressed(block, layer, state, time.monotonic() + own)
        return self._learned(index, [block], pairs, [*candidates, state], started + seconds)

    @torch.no_grad()
    def _regressed(self, block: Block, layer: Layer, state: Rounded, deadline: float) -> Rounded:
        regression, before = Regression(layer, state), block.before(layer)
        models, columns = (self._floats, self._simulation(state, [before])), layer.rows[0].size
        for indices in self._batches([block], self._views.held_out, self._count):
            given = (self._read(side, block.inputs, indices) for side in (0, 1))
            sources = (
                x.run(before, own)[layer.source] for x, own in zip(models, given, strict=True)
            )
            regression.add(*(each.cpu().numpy() for each in sources))
            wanted = max(_PATCHES_PER_COLUMN * columns, _FEWEST_PATCHES)
            enough = wanted if time.monotonic() < deadline else 2 * columns
            if regression.drift.samples >= enough:
                break
        return regression.result(self._plan, self._widths[layer.name])

    def _fit_whole(self, state: Rounded) -> Rounded:
        """Distils the float model, from views that are ever new."""
        blocks = self._network.blocks

        def pairs(indices: Sequence[int]) -> tuple[Values, Values]:
            given = self._views.read(indices, self._device)
            with torch.no_grad():
                return given, _run_all(self._floats, blocks, given)

        if self._views.are_varied:
            self._count = 2**31
        return self._learned(len(blocks), blocks, pairs, [state], self._deadline)

    def _learned(
        self,
        index: int,
        blocks: Sequence[Block],
        pairs: Callable[[Sequence[int]], tuple[Values, Values]],
        candidates: list[Rounded],
        deadline: float,
    ) -> Rounded:
        """Whichever is best on the held-out samples: one of these, or what descent makes of it."""
        judging = list(self._batches(blocks, 0, min(self._views.held_out, _MOST_JUDGING)))
        loss = _Loss(self._network, blocks, pairs(judging[0])[1])

        @torch.no_grad()
        def judged(state: Rounded) -> float:
            run = partial(_run_all, self._simulation(state, blocks), blocks)
            each = [float(loss(run(given), aims)) for given, aims in map(pairs, judging)]
            return float(np.nan_to_num(np.mean(each), nan=np.inf))

        started = time.monotonic()
        losses = list(map(judged, candidates))
        deadline -= (time.monotonic() - started) / len(candidates)
        simulation = self._simulation(candidates[int(np.argmin(losses))], blocks)
        layers = [layer for block in blocks for layer in block.layers]
        self._set_spreads(simulation, blocks, pairs(judging[0])[0])
        reuse = sum(map(self._network.multiply_adds, layers)) / sum(x.rows.size for x in layers)
        batch = min(max(round(_POSITIONS / reuse), 2), self._most_batch(blocks, _LEARNED_VALUES))

        def next_loss() -> Tensor:
            self._progress.update(index, f"{self._left():.0f} s left")
            given, aims = pairs(
                self._rng.integers(self._views.held_out, self._count, batch).tolist()
            )
            return loss(_run_all(simulation, blocks, given), aims)

        simulation.is_coarse = self._floats.is_coarse = True
        steps = descend(simulation, next_loss, 1 if len(blocks) == 1 else _WHOLE_PACE, deadline)
        self._floats.is_coarse = False
        if steps:
            candidates = [*candidates, simulation.result()]
            losses.append(judged(candidates[-1]))
        decibels = ", ".join(f"{-10 * math.log10(max(each, _TINY)):.2f}" for each in losses)
        log.info(
            "block %d: %d layers, %d steps of %d; %s dB", index, len(layers), steps, batch, decibels
        )
        return candidates[int(np.argmin(losses))]

    @torch.no_grad()
    def _set_spreads(
        self, simulation: QuantizedSimulation, blocks: Sequence[Block], given: Values
    ) -> None:
        values = dict(given)
        for block in blocks:
            own = [layer.name for layer in block.layers if layer.name in simulation.layers]
            values |= simulation.run(
                Block(block.steps, block.inputs, [*block.outputs, *own]), values
            )
            for name in own:
                simulation.layers[name].spread = values[name].std(correction=0)


def _run_all(simulation: Simulation, blocks: Sequence[Block], given: Values) -> Values:
    values = dict(given)
    for block in blocks:
        values |= simulation.run(block, values)
    return values


class _Loss:
    """Squared errors over the tensors' variances. The ends count as much as all the others."""

    def __init__(self, network: Network, blocks: Sequence[Block], aims: Values) -> None:
        names = (name for block in blocks if block.layers for name in block.outputs)
        # A mask's values would swamp the sum, and are the same in both models.
        spread = {x: float(aims[x].var(correction=0)) for x in names if aims[x].is_floating_point()}
        usable = {x: each for x, each in spread.items() if _TINY < each < 1 / _TINY**0.5}
        ends = sum(name in network.ends for name in usable)
        self._weights: Mapping[str, float] = {
            name: (1 / ends if name in network.ends else 1 / (len(usable) - ends)) / variance
            for name, variance in usable.items()
        }

    def __call__(self, got: Values, aims: Values) -> Tensor:
        errors = (
            w * torch.nn.functional.mse_loss(got[x], aims[x]) for x, w in self._weights.items()
        )
        return sum(errors, torch.zeros(()))
