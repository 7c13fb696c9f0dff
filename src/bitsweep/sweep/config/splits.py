"""Checks the data before any work, and says where each split's inputs come from."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from bitsweep.data.annotated.annotated_set import AnnotatedSet
from bitsweep.data.annotated.draw import annotated_images, takes_annotations
from bitsweep.data.annotated.readers import is_description
from bitsweep.data.download import download
from bitsweep.data.draw import draw_images
from bitsweep.data.images.decoding import require_size
from bitsweep.data.images.image_set import Entry, ImageSet
from bitsweep.data.images.own_labels import read_own_labels
from bitsweep.data.images.readers import kind_of, read_calibration, read_dataset
from bitsweep.data.sentences.files import calibrating_files, scored_files, training_files
from bitsweep.data.sentences.table import require_size as require_table_size
from bitsweep.data.settings import Dataset, Split
from bitsweep.results.task import StatedTask
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.sweep.config.model_names import absolute
from bitsweep.sweep.config.schema import Config

_CHECKED_INPUTS = 4
_CHECKED_WITH_SPARES = 8
"""An image that cannot be read gives way to the next."""
_MEASURED_EARLY = 1000
"""Every dry run reads these headers. Other images are measured when they are drawn."""
_CALIBRATION_KEY = "calibration.encoding"
_Read = TypeVar("_Read")


def read_setting(key: str, read: Callable[[], _Read]) -> _Read:
    try:
        return read()
    except (BitsweepError, OSError) as error:
        raise ConfigError(f"{key}: {error}") from error


def resolve_splits(
    config: Config,
    own_data: str | None = None,
    key: str = "dataset.path",
    task: StatedTask | None = None,
) -> dict[str, Split]:
    """`own_data` and `task` are those in a model's file."""
    path = own_data or _dataset_path(config.dataset)
    own_path = read_setting(key, lambda: _calibration_path(config, path, own_data, task))
    evaluation = Split(
        name="evaluation",
        path=path,
        count=config.dataset.limit,
        seed=config.dataset.seed,
        pooled=own_path is None,
        encoding=config.dataset.encoding,
    )
    with evaluation.decoding():
        # Whether a model needs the labels is not known before its export.
        scored = read_setting(
            key, lambda: _contents(path, task, partial(read_dataset, needs_labels=False))
        )
    evaluation = evaluation.model_copy(update={"fingerprint": scored.fingerprint()})
    calibration = evaluation.model_copy(
        update={"name": "calibration", "count": config.calibration.count}
    )
    check = _check_split(evaluation, scored)
    if own_path:
        if path and kind_of(path) != kind_of(own_path):
            raise ConfigError(
                f"calibration.path gives {kind_of(own_path)}, but dataset.path {kind_of(path)}. "
                "Give both the same kind, or leave calibration.path unset."
            )
        if own_path != path:
            stated = {"encoding": config.calibration.encoding, "encoding_key": _CALIBRATION_KEY}
            calibration = calibration.model_copy(update={"path": own_path, **stated})
        with calibration.decoding():
            own = read_setting(
                "calibration.path",
                lambda: _contents(own_path, task, read_calibration, calibrating_files),
            )
        _require_disjoint(scored, own)
        calibration = calibration.model_copy(update={"fingerprint": own.fingerprint()})
        if not path:
            check = _check_split(calibration, own)
    return {split.name: split for split in (evaluation, calibration, check)}


def _calibration_path(
    config: Config, path: str | None, own_data: str | None, task: StatedTask | None
) -> str | None:
    """calibration.path is for a model's own data only if that is a table or has a stated task."""
    stated, kind = config.calibration.path and absolute(config.calibration.path), kind_of(path)
    if stated and (not own_data or (kind == kind_of(stated) and (task or kind == "table"))):
        return stated
    return path if path and kind == "table" and training_files(path) else None


def _check_split(source: Split, data: ImageSet) -> Split:
    """It depends on no count or seed, and on no file but those that it may draw."""
    where = source.model_dump(include={"path", "encoding", "encoding_key"})
    split = Split(name="check", count=_CHECKED_INPUTS, **where)
    if not split.path:
        return split
    drawn = draw_images(data.entries, split.model_copy(update={"count": _CHECKED_WITH_SPARES}))
    names = ascii(_class_names(split, data))
    entries = tuple(entry._replace(label=None) for entry in drawn)
    unlabelled = ImageSet(data.name, entries, label_state=names)
    return split.model_copy(update={"fingerprint": unlabelled.fingerprint()})


def _class_names(split: Split, data: ImageSet) -> object:
    """Those that the data gives, since a library keeps them."""
    if isinstance(data, AnnotatedSet):
        return data.categories
    if split.path and kind_of(split.path) == "images" and not data.entries[0].is_imagenets:
        # A model that needs these labels says what is wrong with them.
        with suppress(BitsweepError), split.decoding():
            if found := read_own_labels(split.path, is_scored=True):
                return sorted(set(found.labels))
    return None


def _dataset_path(dataset: Dataset) -> str | None:
    url, checksum = dataset.url, dataset.checksum
    if url and checksum and not dataset.path:
        return str(read_setting("dataset.url", lambda: download(url, checksum)))
    return absolute(dataset.path) if dataset.path else None


def _contents(
    path: str | None,
    task: StatedTask | None,
    read_images: Callable[..., ImageSet],
    tables: Callable[[str], list[Path]] = scored_files,
) -> ImageSet:
    """Arrays and text can only be read for a model, so their files stand for them."""
    if path and kind_of(path) == "table":
        require_table_size(files := tables(path))
        return ImageSet(Path(path).name, tuple(Entry(str(file)) for file in files))
    if not path or kind_of(path) == "images":
        images = _images(path, task, read_images)
        for entry in images.entries[:_MEASURED_EARLY]:
            if path and not entry.member:
                require_size(entry)
        return images
    if not os.path.isfile(path):
        raise BitsweepError(f"{path} does not exist.")
    return ImageSet(Path(path).name, (Entry(path),))


def _images(
    path: str | None, task: StatedTask | None, read_images: Callable[..., ImageSet]
) -> ImageSet:
    if not path or not (annotated := annotated_images(path, task)):
        images: ImageSet = read_images(path)
        return images
    states = [annotated.fingerprint()]
    if not takes_annotations(task) and not is_description(path):
        # A model of another task reads the same folder as plain images.
        with suppress(BitsweepError):
            states.append(read_images(path).fingerprint())
    state, names = " ".join(states), annotated.categories
    return AnnotatedSet(annotated.name, annotated.entries, label_state=state, categories=names)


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
