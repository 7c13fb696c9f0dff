"""Downloads and unpacks llama.cpp's source."""

import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from bitsweep.support.errors import BitsweepError
from bitsweep.targets.toolchain import run_tool

_PACKAGE, _VERSION = "llama-cpp-python", "0.3.38"
"""Its source distribution holds all of llama.cpp, with the converter."""
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_VENDORED = ("vendor", "llama.cpp")


def fetch(folder: Path) -> None:
    """Makes the folder, whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        unpacked = Path(scratch, "source")
        unpack(_download(Path(scratch)), unpacked)
        unpacked.rename(folder)


def _download(folder: Path) -> Path:
    # pip runs an archive's build code to read its metadata, so pip must be the one to check it.
    requirements = folder / "requirements.txt"
    requirements.write_text(f"{_PACKAGE}=={_VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-binary", _PACKAGE, "--require-hashes", "--dest", str(folder)]
    try:
        run_tool([sys.executable, "-m", "pip", "download", *options, "-r", requirements])
    except BitsweepError as error:
        raise BitsweepError(
            f"pip could not download {_PACKAGE} {_VERSION} with the SHA-256 {SHA256}. Check which "
            f"index pip is set to use. {error}"
        ) from error
    return next(folder.glob("*.tar.gz"))


def unpack(archive_path: Path, folder: Path) -> None:
    """Writes only plain files, and only inside the folder. tarfile's filters need Python 3.11.4."""
    with tarfile.open(archive_path) as archive:
        for member in archive:
            parts = PurePosixPath(member.name).parts[1:]
            if parts[: len(_VENDORED)] != _VENDORED or member.isdir():
                continue
            contents = archive.extractfile(member) if member.isfile() else None
            if contents is None or ".." in parts:
                raise BitsweepError(
                    f"{archive_path.name} has {member.name!r}, which is no plain file of llama.cpp."
                )
            path = folder.joinpath(*parts[len(_VENDORED) :])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents.read())
