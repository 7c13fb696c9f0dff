"""Tells the splits of a data set, such as val2017 and train2017, from other neighbours."""

import re
from collections.abc import Collection

from bitsweep.data.images.storage import ARCHIVES

VALIDATION = re.compile(r"(?<![a-z])val(id|idation)?(?![a-z])", re.IGNORECASE)
OTHER_SPLIT = re.compile(r"(?<![a-z])(train|test)(ing)?(?![a-z])", re.IGNORECASE)
_FILES = (*ARCHIVES, ".parquet")
_AFTER_THE_NAME = re.compile(r"(-\d+-of-\d+.*|_[tv]\d+)?(\.[a-z2]+)+$")
"""A shard's number, ImageNet's task or version, and the suffixes."""


def beside_validation(names: Collection[str]) -> set[str]:
    """The names to leave out, because one of the others is the validation split."""
    if any(map(VALIDATION.fullmatch, names)):
        return {name for name in names if not VALIDATION.fullmatch(name)}
    patterns = {_pattern(name, VALIDATION) for name in names if VALIDATION.search(name)}
    others = (name for name in names if OTHER_SPLIT.search(name) and not VALIDATION.search(name))
    return {
        name
        for name in others
        if patterns and (OTHER_SPLIT.fullmatch(name) or _pattern(name, OTHER_SPLIT) in patterns)
    }


def _pattern(name: str, split: re.Pattern[str]) -> str:
    """The letters that are left without the split's word, which the splits of a set share."""
    name = name.lower()
    if name.endswith(_FILES):
        name = _AFTER_THE_NAME.sub("", name)
    return re.sub(r"[\W\d_]", "", split.sub("", name))
