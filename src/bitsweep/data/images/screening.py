"""Reads each drawn image once, so that one which cannot be read is replaced, counted and named."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bitsweep.data.images.decoding import UnreadableImage, decode
from bitsweep.data.images.image_set import Entry, digest_of, left_out
from bitsweep.data.images.storage import read_bytes
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import fingerprint


class Screened(NamedTuple):
    """`contents` holds a hash of the bytes of each usable image, in the order of the draw."""

    contents: dict[Entry, str]
    notes: tuple[str, ...]


def screen(drawn: Sequence[Entry], count: int | None) -> Screened:
    """The first `count` that can be read."""
    wanted, waiting = count or len(drawn), iter(drawn)
    contents: dict[Entry, str] = {}
    remarked: dict[str, list[str]] = defaultdict(list)
    unreadable: list[str] = []
    # Each round goes through an archive once, so the rounds grow with the failures.
    while turn := list(islice(waiting, wanted - len(contents) + len(unreadable))):
        outcomes = {entry: _outcome(entry) for entry in sorted(turn, key=lambda e: e.position)}
        for entry in turn:
            if isinstance(outcome := outcomes[entry], str):
                unreadable.append(f"{entry.name} ({outcome})")
                continue
            contents[entry], remarks = outcome
            for remark in remarks:
                remarked[remark].append(entry.name)
            if len(contents) == wanted:
                waiting = iter(())
                break
    notes = left_out(unreadable, "images cannot be read and are left out")
    if not contents:
        raise BitsweepError(f"No image is left: {''.join(notes)}. Replace them.")
    for remark, names in remarked.items():
        notes += left_out(names, remark)
    return Screened(contents, notes)


def _outcome(entry: Entry) -> tuple[str, tuple[str, ...]] | str:
    """The hash and the remarks, or why there are none."""
    try:
        return _read(entry._replace(box=None), fingerprint(Path(entry.path)))
    except UnreadableImage as error:
        return error.cause
    except OSError as error:
        return error.strerror or str(error)


@lru_cache(1)
def _read(entry: Entry, _version: str) -> tuple[str, tuple[str, ...]]:
    """Cached, as the crops of one photograph follow each other."""
    data = read_bytes(entry)
    image, remarks = decode(entry, data, roughly=True)
    if image.getcolors(1) and decode(entry, data).image.getcolors(1):
        remarks += ("images are one flat colour",)
    return digest_of([data]), remarks
