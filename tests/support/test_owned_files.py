import pytest

from bitsweep.support.errors import BitsweepError
from bitsweep.support.owned_files import (
    owned_files,
    require_replaceable,
    writing_owned,
    writing_set,
)


def write(path, text):
    with writing_owned(path) as partial:
        partial.write_text(text)


def test_only_a_file_as_it_was_written_may_be_replaced(tmp_path):
    ours, edited, theirs = (tmp_path / name for name in ("ours", "edited", "theirs"))
    write(ours, "a")
    write(edited, "a")
    edited.write_text("b")
    theirs.write_text("a")
    require_replaceable([ours, tmp_path / "new"], "--output")
    assert owned_files(tmp_path) == [ours]
    with pytest.raises(BitsweepError, match="edited was changed since"):
        require_replaceable([ours, edited], "--output")
    with pytest.raises(BitsweepError, match=r"theirs exists, .* give --masks another"):
        require_replaceable([theirs], "--masks")


def test_an_input_is_kept_even_if_it_was_an_output_before(tmp_path):
    write(path := tmp_path / "in.npz", "a")
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(BitsweepError, match="is an input too"):
        require_replaceable([path], "--output", [tmp_path / "link/in.npz"])


def test_links_and_folders_are_the_users(tmp_path):
    write(path := tmp_path / "out", "a")
    path.rename(tmp_path / "moved")
    path.symlink_to("moved")
    (tmp_path / "dangling").symlink_to("nothing")
    for taken in (path, tmp_path / "dangling", tmp_path):
        with pytest.raises(BitsweepError, match="Move or delete it"):
            require_replaceable([taken], "--output")


def write_set(folder, files):
    with writing_set(folder, "export", "--output") as scratch:
        for name, text in files.items():
            (scratch / name).parent.mkdir(exist_ok=True)
            (scratch / name).write_text(text)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_a_set_replaces_the_earlier_one_and_nothing_else(tmp_path):
    write_set(tmp_path, {"a.h": "1", "tokenizer.json": "1", "runtime/old.h": "1"})
    write(tmp_path / "model.so", "another command's")
    (tmp_path / "main.c").write_text("theirs")
    write_set(tmp_path, second := {"a.h": "2", "runtime/new.h": "2"})
    assert contents(tmp_path) == second | {"model.so": "another command's", "main.c": "theirs"}


def test_one_edited_file_keeps_the_whole_earlier_set(tmp_path):
    write_set(tmp_path, {"a.h": "1", "example.c": "1", "tokenizer.json": "1"})
    (tmp_path / "example.c").write_text("edited")
    with pytest.raises(BitsweepError, match=r"example\.c was changed"):
        write_set(tmp_path, {"a.h": "2", "example.c": "2"})
    assert contents(tmp_path) == {"a.h": "1", "example.c": "edited", "tokenizer.json": "1"}
