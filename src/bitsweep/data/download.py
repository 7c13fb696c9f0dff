"""Fetches a public data set once, into the user's cache."""

import sys
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import cache_folder
from bitsweep.support.steplog import last_line


def download(url: str, checksum: str) -> Path:
    """A file is kept only once its checksum has matched, so one that exists is not read again."""
    folder = cache_folder() / "datasets" / checksum.replace(":", "-")
    path = folder / (PurePosixPath(urlsplit(url).path).name or "data.tar")
    if path.exists():
        return path
    import pooch

    pooch.get_logger().setLevel("WARNING")
    print(f"bitsweep: downloading {url} to {folder}", file=sys.stderr)
    try:
        pooch.retrieve(url, checksum, path.name, folder, progressbar=sys.stderr.isatty())
    except OSError as error:
        raise BitsweepError(
            f"{url} could not be downloaded ({last_line(error)}). Check the network, or fetch it "
            "yourself and set dataset.path."
        ) from error
    except ValueError as error:
        raise BitsweepError(f"{url} was not kept: {last_line(error)}") from error
    return path
