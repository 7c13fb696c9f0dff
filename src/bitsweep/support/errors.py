"""Errors that are shown to the user as one message, without a traceback."""

import difflib
from collections.abc import Collection, Iterable


class BitsweepError(Exception):
    """A step cannot go on. The message names the cause and the fix."""


class ConfigError(BitsweepError):
    """The sweep is described wrongly, so no work starts."""


class InputError(BitsweepError, ValueError):
    """A model was called with arrays that it does not take."""


DISK_FULL = "The disk is full. Free some space, and run the same command again."


def is_disk_full(error: BaseException) -> bool:
    """By its words, as a linker's or a library's error keeps only those."""
    return "No space left on device" in str(error)


def missing_extra(extra: str, needed_for: str) -> BitsweepError:
    return BitsweepError(
        f"{needed_for} need the extra `{extra}`. Install bitsweep again with [{extra}] after "
        f"its path, as in: pip install '.[{extra}]'"
    )


def nearest(word: str, valid: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in valid}
    return by_lower_case[difflib.get_close_matches(word.lower(), by_lower_case, 1, 0)[0]]


def require_known(key: str, name: str, valid: Collection[str]) -> None:
    if name not in valid:
        raise ConfigError(
            f"{key}: {name!r} is unknown. The nearest is {nearest(name, valid)!r}; "
            f"the choices are {', '.join(valid)}."
        )
