"""The mean and the covariance of the patches that a layer multiplies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np

from bitsweep.quantize.activations.store import ActivationStore
from bitsweep.quantize.layers import Layer

_PATCHES_PER_COLUMN, _FEWEST_PATCHES = 64, 8192
"""GPTQ gains about columns over patches less on other inputs than on those that it saw."""
_MOST_PATCHES_PER_BATCH = 512
_PATCHES_AT_ONCE = 1024
"""Adding fewer to a large covariance would spend the time on reading and writing it."""


@dataclass(frozen=True, eq=False)
class Moments:
    """`mean` is [group][tap and input], of all patches. So many `samples` of them have the
    `sample_mean`, and about that the covariance that `read` gives, which may lie on disk.
    """

    mean: np.ndarray
    samples: int
    sample_mean: np.ndarray
    read: Callable[[], np.ndarray]

    def covariance(self, centred: bool) -> np.ndarray:
        """[group][tap and input][tap and input], about the mean or about zero."""
        mean = self.sample_mean
        return self.read() if centred else self.read() + mean[:, :, None] * mean[:, None]

    def divided(self, channel_scale: np.ndarray) -> Moments:
        by_input = channel_scale.reshape(len(self.mean), -1).astype(np.float32)
        scale = np.tile(by_input, self.mean.shape[1] // by_input.shape[1])
        return replace(
            self,
            mean=self.mean / scale,
            sample_mean=self.sample_mean / scale,
            read=lambda: self.read() / scale[:, :, None] / scale[:, None],
        )


class RunningMoments:
    def __init__(self, layer: Layer, with_covariance: bool, batches: int) -> None:
        self.layer, self._batches, self._samples = layer, 0, 0
        wanted = max(_PATCHES_PER_COLUMN * layer.columns, _FEWEST_PATCHES)
        self._drawn = min(ceil(wanted / batches), _MOST_PATCHES_PER_BATCH) if with_covariance else 0
        self._waiting: list[np.ndarray] = []
        self._total = self._products = np.zeros((), np.float32)
        self._origin = self._sum = np.zeros((layer.groups, layer.columns), np.float32)

    def of_batch(self, source: np.ndarray, batch: int) -> tuple[np.ndarray, np.ndarray | None]:
        """What `add` takes. It changes nothing, so several threads may call it."""
        patches = self.layer.patches(source, self._drawn, batch) if self._drawn else None
        return self.layer.pooled(source), patches

    def add(self, pooled: np.ndarray, patches: np.ndarray | None) -> None:
        self._total = np.add(self._total, pooled, out=self._total if self._batches else None)
        self._batches += 1
        if patches is not None:
            self._waiting.append(patches)
            if sum(waiting.shape[1] for waiting in self._waiting) >= _PATCHES_AT_ONCE:
                self._multiply()

    def _multiply(self) -> None:
        patches = np.concatenate(self._waiting, axis=1)
        self._waiting.clear()
        if not self._samples:
            # Products about a point near the mean keep their digits in float32.
            self._origin = patches.mean(axis=1)
        patches -= self._origin[:, None]
        self._sum = self._sum + patches.sum(axis=1)
        products = patches.swapaxes(1, 2) @ patches
        self._products = np.add(products, self._products, out=products)
        self._samples += patches.shape[1]

    def finished(self, store: ActivationStore) -> Moments:
        """The covariance, which is large, goes to the store."""
        if self._waiting:
            self._multiply()
        shift, key = self._sum / max(self._samples, 1), self.layer.patch_key
        if self._samples:
            self._products /= self._samples
            store.append({key: self._products - shift[:, :, None] * shift[:, None]})
        mean = self.layer.mean_patch(self._total / self._batches)
        return Moments(mean, self._samples, self._origin + shift, partial(store.read, key, 0))
