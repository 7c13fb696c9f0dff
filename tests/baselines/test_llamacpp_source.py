"""llama.cpp's source archive is checked before anything in it runs, and is unpacked safely."""

import io
import os
import tarfile

import pytest

from bitsweep.baselines.llamacpp import source
from bitsweep.support.errors import BitsweepError

TOP = "llama_cpp_python-0.3.38"


def write_archive(path, files, links=()):
    with tarfile.open(path, "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"{TOP}/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
        for name, target in links:
            member = tarfile.TarInfo(f"{TOP}/{name}")
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return path


def test_another_archive_under_the_same_name_is_neither_run_nor_unpacked(tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    files = {
        "pyproject.toml": '[build-system]\nrequires=[]\nbuild-backend="mark"\nbackend-path=["."]',
        "mark.py": f"open({str(ran)!r}, 'w')",
        "vendor/llama.cpp/CMakeLists.txt": "",
    }
    write_archive(tmp_path / f"{TOP}.tar.gz", files)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(BitsweepError, match="DO NOT MATCH THE HASHES"):
        source.fetch(tmp_path / "source")
    assert not ran.exists() and not (tmp_path / "source").exists()


def test_it_unpacks_without_tarfiles_filters(tmp_path, monkeypatch):
    for method in ("extract", "extractall"):
        monkeypatch.delattr(tarfile.TarFile, method)
    files = {"vendor/llama.cpp/src/llama.cpp": "int x;", "README.md": "the binding's"}
    source.unpack(write_archive(tmp_path / "a.tar.gz", files), folder := tmp_path / "source")
    unpacked = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.*")}
    assert unpacked == {"src/llama.cpp": "int x;"}


@pytest.mark.parametrize(
    ("files", "links"),
    [({"vendor/llama.cpp/../outside": "x"}, []), ({}, [("vendor/llama.cpp/src", "..")])],
)
def test_nothing_is_written_outside_its_folder(tmp_path, files, links):
    archive = write_archive(tmp_path / "a.tar.gz", files, links)
    with pytest.raises(BitsweepError, match="no plain file"):
        source.unpack(archive, tmp_path / "source")
    assert list(tmp_path.iterdir()) == [archive]
