"""The inputs of one split of one model: listed in a file, and decoded as they are needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from bitsweep.data.arrays import read_arrays
from bitsweep.data.images.decoding import load_input
from bitsweep.data.images.image_set import Entry, digest_of
from bitsweep.data.images.label_order import why_no_top1
from bitsweep.data.images.storage import read_bytes
from bitsweep.data.random_inputs import random_sample, stack
from bitsweep.data.tokens import Sentence, length_range, mask_among, token_arrays, token_mask
from bitsweep.results.inputs import DrawnInputs, InputList
from bitsweep.results.preprocessing import Preprocessing

_SAMPLES = ("images", "seeds", "rows", "tokens", "sentences")


class Inputs(InputList):
    images: tuple[Entry, ...] = ()
    sentences: tuple[Sentence, ...] = ()
    is_resized: bool = Field(default=False, exclude=True)

    @staticmethod
    def read(path: Path) -> Inputs:
        return Inputs(**dict(DrawnInputs.read(path).inputs))

    def __len__(self) -> int:
        return sum(len(getattr(self, kind)) for kind in _SAMPLES)

    def only(self, wanted: Callable[[int], bool]) -> Inputs:
        """Those whose index is wanted."""
        kept: dict[str, Any] = {
            kind: tuple(each for index, each in enumerate(getattr(self, kind)) if wanted(index))
            for kind in (*_SAMPLES, "row_labels", "raw_labels")
        }
        if self.digest and len(indices := list(filter(wanted, range(len(self))))) < len(self):
            images = sorted(ascii((each.identity, each.box)) for each in kept["images"])
            kept["digest"] = digest_of([self.digest, images or indices])
        return self.model_copy(update=kept)

    @property
    def names(self) -> list[str]:
        return [
            *(entry.name for entry in self.images),
            *(f"seed {seed}" for seed in self.seeds),
            *(f"row {row}" for row in self.rows),
            *(f"window {index}" for index in range(len(self.tokens))),
            *(each.name for each in self.sentences),
        ]

    @property
    def has_imagenet_order(self) -> bool:
        """Whether the model's outputs are known to be ImageNet's classes, in the order of wnids."""
        return not why_no_top1(self.model, self.preprocessing or Preprocessing())

    @property
    def labels(self) -> np.ndarray | None:
        """The right output index of each input, if the model and the data both have them."""
        if self.row_labels:
            return np.array(self.row_labels)
        labels = [entry.label for entry in self.images]
        if not self.preprocessing or not self.has_imagenet_order or None in labels:
            return None
        return np.array(labels) + self.model.first_class(self.preprocessing)

    @property
    def has_own_lengths(self) -> bool:
        """Whether its texts are padded only to the longest in their batch."""
        return bool(self.sentences) and 1 in self.model.inputs[0].open_axes and not self.is_resized

    def at_usual_sizes(self) -> Inputs:
        return self.model_copy(update={"is_resized": True})

    def _length(self, indices: Iterable[int]) -> int | None:
        if not self.has_own_lengths:
            return None
        shortest = length_range(self.model)[0]
        return max(shortest, *(len(self.sentences[index].ids) for index in indices))

    def sample(
        self, index: int, image_bytes: bytes | None = None, length: int | None = None
    ) -> list[np.ndarray]:
        tensors = self.model.inputs
        if self.preprocessing:
            return [load_input(self.images[index], tensors[0], self.preprocessing, image_bytes)]
        if self.arrays:
            arrays = [np.array(x[self.rows[index]]) for x in read_arrays(self.arrays, tensors)]
            pairs = zip(arrays, tensors, strict=True)
            return (
                [np.resize(x, tensor.shape) for x, tensor in pairs] if self.is_resized else arrays
            )
        if self.tokens:
            return token_arrays(tensors, self.tokens[index])
        if self.sentences:
            sentence = self.sentences[index]
            return token_arrays(
                tensors, sentence.ids, sentence.types, self.padding, length or self._length([index])
            )
        return random_sample(tensors, self.seeds[index])

    def real_tokens(self, indices: Sequence[int], given: Sequence[np.ndarray]) -> np.ndarray | None:
        """For each of these inputs, which positions of their batch `given` are no padding."""
        if not self.sentences:
            mask = mask_among(self.model.inputs, given) if self.arrays else None
            return None if mask is None else mask[: len(indices)]
        counts = [len(self.sentences[index].ids) for index in indices]
        return np.array([token_mask(count, given[0].shape[1], self.padding) for count in counts])

    def batch_of(self, indices: Iterable[int]) -> list[np.ndarray]:
        length = self._length(indices := list(indices))
        return stack([self.sample(index, None, length) for index in indices])

    def batches(self, batch: int | None = None) -> Iterator[tuple[list[np.ndarray], int]]:
        """Yield whole batches and how many of their rows count; a short one repeats its last row.

        The next batch is decoded while the caller works. `batch` defaults to the smallest.
        """
        size = batch or self.model.batch_near(1)
        self.model.require_batch(size)
        fetched = self._out_of_order()

        def decode(start: int) -> list[np.ndarray]:
            indices = range(start, min(start + size, len(self)))
            samples = [
                self.sample(index, fetched.get(index), self._length(indices)) for index in indices
            ]
            return stack(samples + samples[-1:] * (size - len(samples)))

        with ThreadPoolExecutor(1) as pool:
            upcoming = pool.submit(decode, 0)
            for start in range(0, len(self), size):
                arrays = upcoming.result()
                if start + size < len(self):
                    upcoming = pool.submit(decode, start + size)
                yield arrays, min(size, len(self) - start)

    def _out_of_order(self) -> dict[int, bytes]:
        """Calibration keeps the order of its draw, so its archives are read beforehand."""
        inside = [
            (entry.position, index) for index, entry in enumerate(self.images) if entry.member
        ]
        if all(first <= second for first, second in pairwise(inside)):
            return {}
        return {index: read_bytes(self.images[index]) for _, index in sorted(inside)}
