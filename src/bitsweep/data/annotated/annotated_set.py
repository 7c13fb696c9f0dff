"""What every form of annotated images gives."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bitsweep.data.images.image_set import Entry, ImageSet
from bitsweep.support.files import fingerprint

_SKEW = 0.02


class Truth(NamedTuple):
    """`corners` are left, top, right and bottom, in the image's pixels."""

    corners: np.ndarray
    categories: np.ndarray
    is_crowd: np.ndarray


@dataclass(frozen=True)
class AnnotatedSet(ImageSet):
    """`entries` are scored, and `training` images calibrate. `categories` are names by number.

    `described_in` is the file that says all this, if there is one. Roboflow's files begin with a
    category that only groups the others, which `first_is_supercategory` says.
    """

    training: tuple[Entry, ...] = ()
    categories: Mapping[int, str] = field(default_factory=dict)
    described_in: Path | None = None
    first_is_supercategory: bool = False

    def has_boxes(self, entries: Iterable[Entry]) -> bool:
        """Whether these are labelled. One without boxes is then an image of no object."""
        return False

    def boxes(self, entry: Entry, size: tuple[int, int]) -> Truth:
        raise NotImplementedError

    def fits(self, entry: Entry, size: tuple[int, int]) -> bool:
        """Whether its boxes were drawn on an image of these proportions."""
        return True

    def first_is_unused(self) -> bool:
        """Whether category 0 has no box, and so may be a supercategory that is not called one."""
        return False

    def stray_boxes(self, entries: Iterable[Entry]) -> tuple[str, ...]:
        """The note on labels that lie among these images' and belong to no image."""
        return ()

    def mask_file(self, entry: Entry) -> Path | None:
        return None

    def label_files(self) -> Iterable[Path]:
        return ()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii((super().fingerprint(), self.categories)).encode())
        training = (Path(entry.path) for entry in self.training)
        for path in filter(None, chain([self.described_in], training, self.label_files())):
            digest.update(ascii((str(path), fingerprint(path))).encode())
        return digest.hexdigest()[:16]


def is_alike(size: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one is the other scaled, give or take the rounding of a side."""
    tolerance = _SKEW + 1 / min(*size, *other)
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= tolerance
