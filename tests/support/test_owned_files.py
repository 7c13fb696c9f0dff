import pytest

from bitsweep.support.errors import BitsweepError
from bitsweep.support.owned_files import owned_files, require_replaceable, writing_owned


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
