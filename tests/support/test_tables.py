import pytest

from bitsweep.support.tables import format_table
from bitsweep.support.text import decode_typed_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["café.jpg 7\n", "é", "“naïve” €5", '<meta charset="koi8-r"> é'])
def test_text_reads_the_same_however_it_was_saved(text, encoding):
    assert decode_typed_text(text.encode(encoding)) == text


def test_a_cell_stays_one_cell_of_text():
    rows = [["a|b\nc", "007"], ["[x]_y", "1e3"]]
    markdown = format_table(["name", "n"], rows, "pipe").splitlines()[2:]
    assert [line.replace(" ", "") for line in markdown] == [r"|a\|bc|007|", r"|\[x\]\_y|1e3|"]
    assert r"{[}x{]}\_y" in format_table(["name", "n"], rows, "latex")
