"""Reads users' YAML within limits that keep that quick, whatever the file holds."""

from pathlib import Path
from typing import Any

import yaml

from bitsweep.support.errors import BitsweepError
from bitsweep.support.text import read_typed_text

MOST_BYTES = 1_000_000
MOST_VALUES = 10_000
MOST_LEVELS = 20
LONGEST_VALUE = 10_000


def read_yaml_text(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise BitsweepError(f"{path} is larger than the limit of {MOST_BYTES:,} bytes. Shorten it.")
    return read_typed_text(path)


def parse_yaml(text: str, path: Path, loader: Any = yaml.SafeLoader) -> Any:
    try:
        _require_limits(text, path)
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        raise BitsweepError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def _require_limits(text: str, path: Path) -> None:
    """From the parser's events, which need no recursion and leave the aliases unexpanded."""
    count = 0
    sizes: dict[str | None, tuple[int, int]] = {}
    """The values and levels behind each anchor."""
    unclosed: list[tuple[str | None, int]] = []
    """Each list or mapping's anchor, and the count before it."""
    levels = [0]
    """The most that has been seen inside each of those, after that of the whole text."""
    for event in yaml.parse(text, yaml.SafeLoader):
        where = f"{path}, line {event.start_mark.line + 1}" if event.start_mark else str(path)
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            levels.append(0)
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = unclosed.pop(), levels.pop() + 1
            sizes[anchor], levels[-1] = (count - before, depth), max(levels[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise BitsweepError(f"{where}: the anchor {event.anchor} holds itself. Remove it.")
            size, depth = sizes.get(event.anchor, (1, 0))
            count, levels[-1] = count + size, max(levels[-1], depth)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
            if len(event.value) > LONGEST_VALUE:
                raise BitsweepError(
                    f"{where}: a value passes the limit of {LONGEST_VALUE:,} characters."
                )
        if len(unclosed) + levels[-1] > MOST_LEVELS:
            raise BitsweepError(f"{where}: it is nested past the limit of {MOST_LEVELS} levels.")
        if count > MOST_VALUES:
            raise BitsweepError(
                f"{where}: it passes the limit of {MOST_VALUES:,} values, with its aliases "
                "written out. Shorten it."
            )
