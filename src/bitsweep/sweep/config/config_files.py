"""Finds and reads the YAML files of a configuration, within limits that keep that quick."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml

from bitsweep.support.errors import ConfigError
from bitsweep.support.text import read_typed_text

MOST_BYTES = 1_000_000
MOST_VALUES = 10_000
MOST_LEVELS = 20
LONGEST_VALUE = 10_000
_MOST_CPU_SECONDS = 4


def config_files(folder: Path) -> dict[str, list[Path]]:
    """By the name that Hydra knows each by, such as target/host."""
    files = defaultdict(list)
    for path in sorted(folder.rglob("*.[yY]*")):
        name = path.relative_to(folder).with_suffix("")
        is_hidden = any(part.startswith(".") for part in name.parts)
        if path.suffix.lower() in (".yaml", ".yml") and not (is_hidden or path.is_dir()):
            files[name.as_posix()].append(path)
    return files


def read_config_file(paths: Sequence[Path]) -> str:
    """`paths` are the files of one name."""
    path, *others = paths
    if others:
        raise ConfigError(f"{path} and {others[0]} have the same name. Remove or rename one.")
    if not path.is_file():
        raise ConfigError(f"{path} is no file, or a link to nothing. Replace or remove it.")
    if path.stat().st_size > MOST_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MOST_BYTES:,} bytes. Shorten it.")
    try:
        text = read_typed_text(path)
        _require_limits(text, path)
        values = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    if values is None:
        raise ConfigError(f"{path} is empty. Fill it in or remove it.")
    return text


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
                raise ConfigError(f"{where}: the anchor {event.anchor} holds itself. Remove it.")
            size, depth = sizes.get(event.anchor, (1, 0))
            count, levels[-1] = count + size, max(levels[-1], depth)
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
            if len(event.value) > LONGEST_VALUE:
                raise ConfigError(
                    f"{where}: a value passes the limit of {LONGEST_VALUE:,} characters."
                )
        if len(unclosed) + levels[-1] > MOST_LEVELS:
            raise ConfigError(f"{where}: it is nested past the limit of {MOST_LEVELS} levels.")
        if count > MOST_VALUES:
            raise ConfigError(
                f"{where}: it passes the limit of {MOST_VALUES:,} values, with its aliases "
                "written out. Shorten it."
            )


class _OutOfTime(BaseException):
    """No Exception, which Hydra would catch and wrap."""


@contextmanager
def bounded(what: str) -> Iterator[None]:
    """Around Hydra, whose interpolations and defaults lists can grow without end too."""
    started = time.thread_time()

    def stop(*_: object) -> None:
        # The timer counts every thread's time, and a runtime's may be spinning.
        if time.thread_time() - started > _MOST_CPU_SECONDS:
            raise _OutOfTime

    advice = "Look for a ${...} or a defaults list that holds itself, or that multiplies others."
    # Only the main thread is given signals.
    if can_stop := threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGVTALRM, stop)
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_SECONDS, 0.1)
    try:
        yield
    except _OutOfTime:
        raise ConfigError(
            f"{what} takes more than the limit of {_MOST_CPU_SECONDS} s to read. {advice}"
        ) from None
    except (RecursionError, MemoryError):
        raise ConfigError(f"{what} is nested too deeply, or grows too large. {advice}") from None
    finally:
        if can_stop:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous)


def bundle_root() -> Path:
    """Of the Snakefile, profiles and config/: inside a wheel's package, or else the checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "bundle" if (package / "bundle").is_dir() else package.parents[1]
