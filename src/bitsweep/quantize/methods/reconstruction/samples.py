"""Every sample's tensors at the start of the next block, from both models."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bitsweep.data.inputs import Inputs
from bitsweep.quantize.activations.walk import Block
from bitsweep.quantize.methods.reconstruction.blocks import Network
from bitsweep.quantize.methods.reconstruction.simulation import Simulation
from bitsweep.quantize.methods.reconstruction.store import BYTES_PER_VALUE, SampleStore
from bitsweep.quantize.methods.reconstruction.views import Views

_MODELS = 2
_MOST_BYTES, _MOST_VIEWS = 8e9, 8
_FEWEST = 64
"""On fewer, a fit can be worse than its start on other inputs."""
_PASSED_VALUES = 2**24
_STORING = 1.5
"""Times a block's own time: what it takes with reading, rounding and writing."""


class Samples:
    """There are as many as can pass through both models in these `seconds`.

    `passing` holds what one sample takes in each block of one model.
    """

    def __init__(
        self, network: Network, held_out: Inputs, fitting: Inputs, folder: Path, seconds: float
    ) -> None:
        self._network, self.folder = network, folder
        self.passing = list(self._timed_blocks(held_out))
        room = min(_MOST_BYTES, shutil.disk_usage(folder).free / 2) / self._bytes_of_one()
        most = int(max(min(seconds / (2 * sum(self.passing)), room), _FEWEST))
        self.views = Views(held_out, fitting, network.inputs, folder, most)
        self.held_out, self.count = self.views.held_out, self.views.plain
        if self.views.are_varied:
            self.count = max(min(most, self.count * _MOST_VIEWS), self.count)

    @torch.no_grad()
    def _timed_blocks(self, inputs: Inputs) -> Iterator[float]:
        network, (arrays, _) = self._network, next(inputs.at_optimal_shapes().batches())
        tensors = (torch.tensor(array, device=network.device)[None] for array in arrays)
        values, floats = dict(zip(network.inputs, tensors, strict=True)), Simulation(network)
        for block in network.blocks:
            floats.run(block, values)
            started = time.monotonic()
            values |= floats.run(block, values)
            yield _STORING * (time.monotonic() - started)

    def _bytes_of_one(self) -> int:
        network, live, most = self._network, set(self._network.inputs), 0
        for block in network.blocks:
            most = max(most, sum(map(network.sizes.__getitem__, {*live, *block.outputs})))
            live = set(block.live)
        return _MODELS * BYTES_PER_VALUE * most

    def batches(self, blocks: Sequence[Block], first: int, stop: int) -> list[range]:
        size = self._network.batch_within(blocks, _PASSED_VALUES)
        return [range(start, min(start + size, stop)) for start in range(first, stop, size)]


class SampleStream:
    """The samples on their way through one model, which `simulation` gives for each block."""

    def __init__(
        self, samples: Samples, simulation: Callable[[Block], Simulation], device: torch.device
    ) -> None:
        self._samples, self._simulation, self._device = samples, simulation, device
        self.store = SampleStore(samples.folder)

    def read(self, names: Sequence[str], indices: Sequence[int]) -> dict[str, Tensor]:
        stored = [name for name in names if name in self.store]
        values = {name: self.store.samples(name, indices, self._device) for name in stored}
        if len(stored) < len(names):
            values |= self._samples.views.read(indices, self._device)
        return values

    def run(self, block: Block) -> Iterator[dict[str, np.ndarray]]:
        simulation = self._simulation(block)
        for indices in self._samples.batches([block], 0, self._samples.count):
            with torch.no_grad():
                results = simulation.run(block, self.read(block.inputs, indices))
            yield from self.store.encoded(results)
