"""ImageNet's thousand classes, and the labels that any copy of it must agree with."""

import re
from functools import cache
from importlib import metadata
from pathlib import Path

from bitsweep.support.errors import BitsweepError

WNID = re.compile(r"n\d{8}", re.IGNORECASE)
_FIRST_LABELS = {1: 65, 2: 970, 3: 230}


@cache
def class_indices() -> dict[str, int]:
    """A class is its wnid's place among all thousand, never among the folders that are present."""
    wnids = Path(__file__).with_name("wnids.txt").read_text().split()
    return {wnid: index for index, wnid in enumerate(wnids)}


def index_of(wnid: str, where: object) -> int:
    if wnid.lower() not in class_indices():
        raise BitsweepError(f"{where}: {wnid} is not an ImageNet-1k class. Move it away.")
    return class_indices()[wnid.lower()]


def require_index(label: int, name: object, validation_number: int | None, where: object) -> None:
    known = _FIRST_LABELS.get(validation_number or 0, label)
    if label != known or not 0 <= label < len(class_indices()):
        expected = f"{known}" if label != known else "from 0 to 999"
        raise BitsweepError(
            f"{where}: {name} has label {label}, but must be {expected}. Classes are numbered "
            "from 0 in the order of their wnids, not by the devkit's ids."
        )


def class_names() -> list[str]:
    """WordNet's words for each class, from the list that timm carries."""
    path = metadata.distribution("timm").locate_file("timm/data/_info/imagenet_synset_to_lemma.txt")
    lemmas = dict(line.split("\t") for line in path.read_text().splitlines())
    return [lemmas[wnid] for wnid in class_indices()]
