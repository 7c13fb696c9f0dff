"""Finds and reads the YAML files of a configuration, within limits that keep that quick."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.support.limited_yaml import parse_yaml, read_yaml_text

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
    try:
        text = read_yaml_text(path)
        values = parse_yaml(text, path)
    except BitsweepError as error:
        raise ConfigError(str(error)) from error
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    if values is None:
        raise ConfigError(f"{path} is empty. Fill it in or remove it.")
    return text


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
