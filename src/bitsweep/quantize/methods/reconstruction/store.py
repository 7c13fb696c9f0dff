"""Samples of torch tensors in an activation store, all on disk and with floats in bfloat16."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bitsweep.quantize.activations.store import ActivationStore
from bitsweep.support.errors import BitsweepError

BYTES_PER_VALUE = 2
_IMAGES = 5
"""The rank of samples of images. torch convolves fastest with their channels last."""


class SampleStore(ActivationStore):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, budget=0)
        self._types: dict[str, tuple[torch.dtype, torch.Size]] = {}

    def encoded(self, values: Mapping[str, Tensor]) -> Iterator[dict[str, np.ndarray]]:
        """What to append for each sample. The tensors have a first axis of samples."""
        arrays = [self._encoded(name, samples) for name, samples in values.items()]
        for sample in zip(*arrays, strict=True):
            yield dict(zip(values, map(np.asarray, sample), strict=True))

    def _encoded(self, name: str, samples: Tensor) -> np.ndarray:
        _, shape = self._types.setdefault(name, (samples.dtype, samples.shape[1:]))
        if samples.shape[1:] != shape:
            raise BitsweepError(
                f"The shape of {name!r} depends on the input's values, so the layers after "
                "it cannot be reconstructed. Use `rounding: gptq`."
            )
        samples = samples.movedim(2, -1) if samples.ndim == _IMAGES else samples
        if samples.is_floating_point():
            samples = samples.to(torch.bfloat16).view(torch.int16)
        return samples.cpu().contiguous().numpy()

    def samples(self, name: str, indices: Sequence[int], device: torch.device) -> Tensor:
        samples, (dtype, _) = torch.from_numpy(self.stacked(name, indices)), self._types[name]
        if dtype.is_floating_point:
            samples = samples.view(torch.bfloat16)
        samples = samples.to(device, dtype)
        return samples.movedim(-1, 2) if samples.ndim == _IMAGES else samples
