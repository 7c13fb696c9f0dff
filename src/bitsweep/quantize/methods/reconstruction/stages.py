"""Fits one block after another, in the time that there is."""

import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from bitsweep.data.inputs import Inputs
from bitsweep.quantize.activations.walk import Block, walk
from bitsweep.quantize.bit_config import BitConfigs
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.methods.reconstruction.blocks import Network
from bitsweep.quantize.methods.reconstruction.checkpoints import Checkpoints
from bitsweep.quantize.methods.reconstruction.descent import descend
from bitsweep.quantize.methods.reconstruction.loss import Loss, channel_importance
from bitsweep.quantize.methods.reconstruction.regression import Regression
from bitsweep.quantize.methods.reconstruction.samples import Samples, SampleStream
from bitsweep.quantize.methods.reconstruction.simulation import (
    QuantizedSimulation,
    Simulation,
    Values,
)
from bitsweep.quantize.state import QuantizedParameters, QuantizerState
from bitsweep.support.steplog import Progress, log, terminal

_PASSING_SHARE, _REGRESSION_SHARE = 0.25, 0.3
"""Of the time, for passing samples on, and of a block's, for closed forms."""
_POSITIONS, _LEARNED_VALUES = 800, 2**27
"""A step's batch multiplies each weight about so often, and its tensors hold at most so much."""
_PATCHES_PER_COLUMN, _FEWEST_PATCHES = 12, 16_384
_MOST_JUDGING = 32


class Stages:
    def __init__(
        self,
        state: QuantizerState,
        configs: BitConfigs,
        inputs: tuple[Inputs, Inputs],
        threads: int,
        checkpoints: Checkpoints,
        clock: tuple[float, float],
    ) -> None:
        """`inputs` are the held-out and the fitting ones. `clock` has its start and its end."""
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._state, self._configs, self._checkpoints = state, configs, checkpoints
        self._started, self._deadline = clock
        sample = next(inputs[0].at_optimal_shapes().batches())[0]
        self._network = network = Network(state.model, state.layers, sample, threads, device)
        self._floats, self._rng = Simulation(network), np.random.default_rng(0)
        seconds = _PASSING_SHARE * self._left()
        self._samples = samples = Samples(network, *inputs, checkpoints.folder, seconds)
        stop = min(samples.held_out + _MOST_JUDGING, samples.count)
        batches = samples.batches(network.blocks, samples.held_out, stop)
        self._importance = channel_importance(
            network, (samples.views.read(x, device) for x in batches)
        )
        self._settled: set[str] = set()
        self._progress = Progress(len(network.blocks), "blocks reconstructed")
        log.info("%d blocks and %d samples, on the %s", len(network.blocks), samples.count, device)

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, parameters: QuantizedParameters) -> QuantizedParameters:
        blocks, checkpoints, device = self._network.blocks, self._checkpoints, self._network.device
        if done := sum(map(checkpoints.has, range(len(blocks)))):
            terminal.info("%d blocks were already reconstructed", done)
        if done == len(blocks):
            for index in range(done):
                parameters = checkpoints.load(index, parameters)
            return parameters

        def settle(block: Block) -> Simulation:
            simulation = self._simulation(parameters, block)
            self._settled.update(simulation.steps)
            return simulation

        self._float_stream = SampleStream(self._samples, lambda _: self._floats, device)
        self._quantized_stream = SampleStream(self._samples, settle, device)
        streams = self._float_stream, self._quantized_stream
        for index, _ in enumerate(walk(self._blocks_in_time(done), *streams)):
            if index < done:
                parameters = checkpoints.load(index, parameters)
                continue
            before, parameters = parameters, self._fit_block(index, parameters)
            checkpoints.save(index, before, parameters, time.monotonic() - self._started)
            self._progress.update(index + 1)
        return parameters

    def _blocks_in_time(self, done: int) -> Iterator[Block]:
        blocks = self._network.blocks
        for index, block in enumerate(blocks):
            if index >= done and self._left() <= 0:
                terminal.warning("no time is left after %d of %d blocks", index, len(blocks))
                return
            yield block

    def _simulation(self, parameters: QuantizedParameters, block: Block) -> QuantizedSimulation:
        network, settled = self._network, self._settled
        return QuantizedSimulation(
            network, self._state, self._configs, parameters, [block], settled
        )

    def _effort(self, layers: Sequence[Layer]) -> float:
        """Many weights need many steps, and many positions make each of those slow."""
        return sum(math.sqrt(x.size * self._network.multiply_adds(x)) for x in layers)

    def _fit_block(self, index: int, parameters: QuantizedParameters) -> QuantizedParameters:
        (block, *later), samples = self._network.blocks[index:], self._samples
        if not block.layers:
            return parameters
        reserved = samples.count * (2 * sum(samples.passing[index:]) - samples.passing[index])
        effort = self._effort(block.layers)
        share = effort / (effort + sum(self._effort(rest.layers) for rest in later))
        seconds = share * max(self._left() - reserved, 0)
        deadline, regressed = time.monotonic() + seconds, parameters
        for layer in (x for x in block.layers if x.name in parameters.layers and x.has_patches):
            if (now := time.monotonic()) < deadline:
                allowed = _REGRESSION_SHARE * seconds * self._effort([layer]) / effort
                regressed = self._regressed(block, layer, regressed, now + allowed)
        return self._learned(index, [parameters, regressed], deadline)

    @torch.no_grad()
    def _regressed(
        self, block: Block, layer: Layer, parameters: QuantizedParameters, deadline: float
    ) -> QuantizedParameters:
        regression, before, samples = (
            Regression(layer, parameters),
            block.before(layer),
            self._samples,
        )
        quantized, columns = self._simulation(parameters, before), layer.columns

        def source(model: Simulation, stream: SampleStream, indices: range) -> np.ndarray:
            given = stream.read(block.inputs, indices)
            return np.asarray(model.run(before, given)[layer.source].cpu())

        for indices in samples.batches([block], samples.held_out, samples.count):
            regression.add(
                source(self._floats, self._float_stream, indices),
                source(quantized, self._quantized_stream, indices),
            )
            wanted = max(_PATCHES_PER_COLUMN * columns, _FEWEST_PATCHES)
            if regression.drift.samples >= (wanted if time.monotonic() < deadline else 2 * columns):
                break
        return regression.result(self._state, self._configs[layer.name])

    def _learned(
        self, index: int, candidates: list[QuantizedParameters], deadline: float
    ) -> QuantizedParameters:
        """Whichever is best on the held-out samples: one of these, or what descent makes of it."""
        network, samples, block = self._network, self._samples, self._network.blocks[index]

        def pair(indices: Sequence[int]) -> tuple[Values, Values]:
            given = self._quantized_stream.read(block.inputs, indices)
            return given, self._float_stream.read(block.outputs, indices)

        judging = samples.batches([block], 0, min(samples.held_out, _MOST_JUDGING))
        example, aims = pair(judging[0])
        loss = Loss(network, block, self._importance, aims)

        @torch.no_grad()
        def judged(parameters: QuantizedParameters) -> float:
            simulated = self._simulation(parameters, block)
            errors = [float(loss(simulated.run(block, x), y)) for x, y in map(pair, judging)]
            return float(np.nan_to_num(np.mean(errors), nan=np.inf))

        started = time.monotonic()
        losses = list(map(judged, candidates))
        deadline -= (time.monotonic() - started) / len(candidates)
        simulation = self._simulation(candidates[int(np.argmin(losses))], block)
        simulation.measure_spreads(block, example)
        layers = block.layers
        reuse = sum(map(network.multiply_adds, layers)) / sum(x.size for x in layers)
        batch = min(
            max(round(_POSITIONS / reuse), 2), network.batch_within([block], _LEARNED_VALUES)
        )

        def next_loss() -> Tensor:
            self._progress.update(index, f"{self._left():.0f} s left")
            given, aims = pair(self._rng.integers(samples.held_out, samples.count, batch).tolist())
            return loss(simulation.run(block, given), aims)

        simulation.is_coarse = True
        steps = descend(simulation, next_loss, deadline)
        if steps:
            candidates = [*candidates, simulation.result()]
            losses.append(judged(candidates[-1]))
        errors = ", ".join(f"{error:.4g}" for error in losses)
        log.info(
            "block %d: %d steps of %d samples; held-out errors %s", index, steps, batch, errors
        )
        return candidates[int(np.argmin(losses))]
