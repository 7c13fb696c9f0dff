"""Every sample's tensors at the start of the next block, from both models."""

import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from bitsweep.data.inputs import Inputs
from bitsweep.quantize.reconstruction.blocks import Block, Network
from bitsweep.quantize.reconstruction.simulation import Simulation
from bitsweep.quantize.reconstruction.store import BYTES_PER_VALUE, Store
from bitsweep.quantize.reconstruction.views import Views

Side = Literal["float", "quantized"]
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
        self._network, self._folder = network, folder
        self._stores: dict[Side, dict[str, Store]] = {"float": {}, "quantized": {}}
        self.passing = list(self._timed_blocks(held_out))
        room = min(_MOST_BYTES, shutil.disk_usage(folder).free / 2) / self._bytes_of_one()
        most = int(max(min(seconds / (2 * sum(self.passing)), room), _FEWEST))
        self.views = Views(held_out, fitting, network.inputs, folder, most)
        self.held_out, self.count = self.views.held_out, self.views.plain
        if self.views.are_varied:
            self.count = max(min(most, self.count * _MOST_VIEWS), self.count)

    @torch.no_grad()
    def _timed_blocks(self, inputs: Inputs) -> Iterator[float]:
        network, (arrays, _) = self._network, next(inputs.at_usual_sizes().batches())
        tensors = (torch.tensor(each, device=network.device)[None] for each in arrays)
        values, floats = dict(zip(network.inputs, tensors, strict=True)), Simulation(network)
        for block in network.blocks:
            floats.run(block, values)
            started = time.monotonic()
            values |= floats.run(block, values)
            yield _STORING * (time.monotonic() - started)

    def _bytes_of_one(self) -> int:
        network, live, most = self._network, set(self._network.inputs), 0
        for index, block in enumerate(network.blocks):
            live |= {*block.outputs}
            most = max(most, sum(map(network.sizes.__getitem__, live)))
            live &= self._read_after(index)
        return len(self._stores) * BYTES_PER_VALUE * most

    def _read_after(self, index: int) -> set[str]:
        return {name for block in self._network.blocks[index + 1 :] for name in block.inputs}

    def read(self, side: Side, names: Sequence[str], indices: Sequence[int]) -> dict[str, Tensor]:
        stores, device = self._stores[side], self._network.device
        values = {name: stores[name].read(indices, device) for name in names if name in stores}
        return values if len(values) == len(names) else values | self.views.read(indices, device)

    def batches(self, blocks: Sequence[Block], first: int, stop: int) -> list[range]:
        size = self._network.batch_within(blocks, _PASSED_VALUES)
        return [range(start, min(start + size, stop)) for start in range(first, stop, size)]

    @torch.no_grad()
    def pass_through(self, block: Block, simulation: Simulation, side: Side) -> None:
        stores = {name: Store(self._folder, name) for name in block.outputs}
        for indices in self.batches([block], 0, self.count):
            results = simulation.run(block, self.read(side, block.inputs, indices))
            for name, value in results.items():
                stores[name].append(value)
        self._stores[side] |= stores

    def forget_before(self, index: int) -> None:
        """What no block after this one reads."""
        for stores in self._stores.values():
            for name in stores.keys() - self._read_after(index):
                del stores[name]
