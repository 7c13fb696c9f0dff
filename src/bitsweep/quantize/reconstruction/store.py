"""A tensor's values for every sample, on disk, so that memory does not grow with their number."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from bitsweep.support.errors import BitsweepError

BYTES_PER_VALUE = 2
_IMAGES = 5
"""The rank of samples of images. torch convolves fastest with their channels last."""


class Store:
    """Its file has no name, so a killed run leaves none behind. Floats are kept in bfloat16."""

    def __init__(self, folder: Path, name: str) -> None:
        self._file, self._name = tempfile.TemporaryFile(dir=folder), name  # noqa: SIM115
        self._one: Tensor | None = None

    def __del__(self) -> None:
        self._file.close()

    def append(self, samples: Tensor) -> None:
        self._dtype = samples.dtype
        samples = samples.movedim(2, -1) if samples.ndim == _IMAGES else samples
        samples = samples.to("cpu", torch.bfloat16 if samples.is_floating_point() else None)
        if self._one is None:
            self._one = samples[0].clone()
        if samples.shape[1:] != self._one.shape:
            raise BitsweepError(
                f"The shape of {self._name!r} depends on the input's values, so the layers after "
                "it cannot be reconstructed. Use `rounding: gptq`."
            )
        self._file.seek(0, 2)
        self._file.write(samples.contiguous().flatten().view(torch.uint8).numpy())

    def read(self, indices: Iterable[int], device: torch.device) -> Tensor:
        if self._one is None:
            raise IndexError(f"{self._name} has no samples")
        samples = self._one.new_empty((len(indices := list(indices)), *self._one.shape))
        for index, sample in zip(indices, samples, strict=True):
            self._file.seek(index * self._one.nbytes)
            self._file.readinto(sample.view(-1).view(torch.uint8).numpy())
        samples = samples.to(device, self._dtype)
        return samples.movedim(-1, 2) if samples.ndim == _IMAGES else samples
