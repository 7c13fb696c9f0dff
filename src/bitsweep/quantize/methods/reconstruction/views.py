"""The inputs that are fitted on. Images are varied, as a few thousand would be learned by heart."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bitsweep.data.inputs import Inputs
from bitsweep.quantize.methods.reconstruction.store import SampleStore

_LARGEST_SHIFT = 1 / 8
_MIXED_SHARE = 0.5


class Views:
    """The first `held_out` are never fitted on. Past the `plain` ones, each is a new variation."""

    def __init__(
        self, held_out: Inputs, fitting: Inputs, names: Sequence[str], folder: Path, most: int
    ) -> None:
        self._names, self._store = names, SampleStore(folder)
        self.are_varied, self.plain = bool(fitting.preprocessing), 0
        self._add(held_out)
        self.held_out = self.plain
        self._add(fitting.only(lambda index: index < most))

    def _add(self, inputs: Inputs) -> None:
        for arrays, _ in inputs.at_optimal_shapes().batches():
            tensors = (torch.tensor(array)[None] for array in arrays)
            self._store.append(*self._store.encoded(dict(zip(self._names, tensors, strict=True))))
            self.plain += 1

    def read(self, indices: Sequence[int], device: torch.device) -> dict[str, Tensor]:
        store = self._store
        if max(indices) < self.plain:
            return {name: store.samples(name, indices, device) for name in self._names}
        (name,) = self._names
        parts = [
            self._varied(name, i, device) if i >= self.plain else store.samples(name, [i], device)
            for i in indices
        ]
        return {name: torch.cat(parts)}

    def _varied(self, name: str, seed: int, device: torch.device) -> Tensor:
        """Shifted, perhaps mirrored, and perhaps with a part of another pasted in."""
        rng = np.random.default_rng(seed)
        drawn = rng.integers(self.held_out, self.plain, 2).tolist()
        image, other = self._store.samples(name, drawn, device)
        # The channels are the shortest axis of a sample, in either layout.
        rows, columns = (2, 3) if image.shape[1] <= image.shape[3] else (1, 2)
        if rng.random() < _MIXED_SHARE:
            part = [slice(None)] * image.ndim
            for axis in (rows, columns):
                part[axis] = slice(*np.sort(rng.integers(image.shape[axis] + 1, size=2)))
            image[tuple(part)] = other[tuple(part)]
        shifts = [
            int(image.shape[a] * _LARGEST_SHIFT * rng.uniform(-1, 1)) for a in (rows, columns)
        ]
        image = image.roll(shifts, (rows, columns))
        return (image.flip(columns) if rng.random() < 0.5 else image)[None]
