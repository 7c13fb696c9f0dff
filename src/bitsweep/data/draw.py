"""Which samples of a data set calibrate, and which are scored."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from bitsweep.data.images.image_set import Entry
from bitsweep.data.settings import Split
from bitsweep.support.errors import BitsweepError

_POOL_SHARE = 10
_LARGEST_POOL = 1024
_Sample = TypeVar("_Sample")


def draw_images(entries: Sequence[Entry], split: Split) -> tuple[Entry, ...]:
    return in_reading_order(in_drawing_order(entries, split)[: split.count], split)


def in_drawing_order(entries: Sequence[Entry], split: Split) -> list[Entry]:
    """All of the split's, by name and seed alone, so every form of a data set gives one draw."""
    part = _part_of_split(entries, split, lambda entry: (entry.identity, entry.box), _POOL_SHARE)
    if split.name != "evaluation":
        return part
    # No class has a second image before every class has had its first.
    taken: Counter[int | None] = Counter()
    turns = {}
    for entry in part:
        turns[entry] = taken[entry.label]
        taken[entry.label] += 1
    return sorted(part, key=turns.__getitem__)


def in_reading_order(drawn: Iterable[Entry], split: Split) -> tuple[Entry, ...]:
    is_scored = split.name == "evaluation"
    return tuple(sorted(drawn, key=lambda entry: entry.position) if is_scored else drawn)


def draw_indices(count: int, split: Split, pool_share: int = _POOL_SHARE) -> tuple[int, ...]:
    return tuple(
        _part_of_split(range(count), split, lambda index: (index,), pool_share)[: split.count]
    )


def _part_of_split(
    samples: Sequence[_Sample],
    split: Split,
    identity: Callable[[_Sample], tuple[object, ...]],
    pool_share: int,
) -> list[_Sample]:
    def rank(sample: _Sample) -> bytes:
        return hashlib.sha256(ascii((split.seed, *identity(sample))).encode()).digest()

    shuffled = sorted(samples, key=rank)
    if not split.pooled:
        return shuffled
    if len(shuffled) < 2:
        raise BitsweepError("One input cannot both calibrate and score. Set calibration.path.")
    pool = min(max(len(shuffled) // pool_share, 1), _LARGEST_POOL)
    return shuffled[:pool] if split.name != "evaluation" else shuffled[pool:]
