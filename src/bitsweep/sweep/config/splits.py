"""Checks the data before any work, and says where each split's inputs come from."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from bitsweep.data.download import download
from bitsweep.data.draw import draw_images
from bitsweep.data.images.decoding import require_size
from bitsweep.data.images.image_set import Entry, ImageSet
from bitsweep.data.images.readers import kind_of, read_dataset, read_unlabelled
from bitsweep.data.settings import Dataset, Split
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.sweep.config.model_names import absolute
from bitsweep.sweep.config.schema import Config

_CHECKED_INPUTS = 4
_CHECKED_WITH_SPARES = 8
"""An image that cannot be read gives way to the next."""
_MEASURED_EARLY = 1000
"""Every dry run reads these headers. Other images are measured when they are drawn."""
_Read = TypeVar("_Read")


def read_setting(key: str, read: Callable[[], _Read]) -> _Read:
    try:
        return read()
    except (BitsweepError, OSError) as error:
        raise ConfigError(f"{key}: {error}") from error


def resolve_splits(
    config: Config, own_data: str | None = None, key: str = "dataset.path"
) -> dict[str, Split]:
    """A model's `own_data` both calibrates and scores it."""
    path = own_data or _dataset_path(config.dataset)
    own_path = (
        absolute(config.calibration.path) if config.calibration.path and not own_data else None
    )
    # Whether a model needs the labels is not known before its export.
    scored = read_setting(key, lambda: _contents(path, partial(read_dataset, needs_labels=False)))
    evaluation = Split(
        name="evaluation",
        path=path,
        count=config.dataset.limit,
        seed=config.dataset.seed,
        pooled=own_path is None,
        fingerprint=scored.fingerprint(),
    )
    calibration = {"name": "calibration", "count": config.calibration.count}
    if own_path:
        if path and kind_of(path) != kind_of(own_path):
            raise ConfigError(
                f"calibration.path gives {kind_of(own_path)}, but dataset.path {kind_of(path)}. "
                "Give both the same kind, or leave calibration.path unset."
            )
        own = read_setting("calibration.path", lambda: _contents(own_path, read_unlabelled))
        _require_disjoint(scored, own)
        calibration |= {"path": own_path, "fingerprint": own.fingerprint()}
    check = _check_split(path, scored) if path or not own_path else _check_split(own_path, own)
    return {
        each.name: each for each in (evaluation, evaluation.model_copy(update=calibration), check)
    }


def _check_split(path: str | None, data: ImageSet) -> Split:
    """It depends on no count or seed, and on no file but those that it may draw."""
    split = Split(name="check", path=path, count=_CHECKED_INPUTS)
    if not path:
        return split
    drawn = draw_images(data.entries, split.model_copy(update={"count": _CHECKED_WITH_SPARES}))
    unlabelled = ImageSet(data.name, tuple(entry._replace(label=None) for entry in drawn))
    return split.model_copy(update={"fingerprint": unlabelled.fingerprint()})


def _dataset_path(dataset: Dataset) -> str | None:
    url, checksum = dataset.url, dataset.checksum
    if url and checksum and not dataset.path:
        return str(read_setting("dataset.url", lambda: download(url, checksum)))
    return absolute(dataset.path) if dataset.path else None


def _contents(path: str | None, read_images: Callable[..., ImageSet]) -> ImageSet:
    """Arrays and text can only be read for a model, so their file stands for them."""
    if not path or kind_of(path) == "images":
        images = read_images(path)
        for entry in images.entries[:_MEASURED_EARLY]:
            if path and not entry.member:
                require_size(entry)
        return images
    if not os.path.isfile(path):
        raise BitsweepError(f"{path} does not exist.")
    return ImageSet(Path(path).name, (Entry(path),))


def _require_disjoint(scored: ImageSet, calibrating: ImageSet) -> None:
    @cache
    def file(path: str) -> tuple[int, int] | str:
        status = os.stat(path) if os.path.exists(path) else None
        return (status.st_dev, status.st_ino) if status else path

    taken = {(file(entry.path), entry.offset) for entry in scored.entries}
    if shared := [e.name for e in calibrating.entries if (file(e.path), e.offset) in taken]:
        raise ConfigError(
            f"calibration.path: {shared[0]} would be scored too. Use other inputs, or leave the "
            "key unset to reserve a part of the data set."
        )
