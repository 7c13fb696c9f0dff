from bitsweep.support.tables import format_table


def test_a_cell_stays_one_cell_of_text():
    rows = [["a|b\nc", "007"], ["[x]_y", "1e3"]]
    markdown = format_table(["name", "n"], rows, "pipe").splitlines()[2:]
    assert [line.replace(" ", "") for line in markdown] == [r"|a\|bc|007|", r"|\[x\]\_y|1e3|"]
    assert r"{[}x{]}\_y" in format_table(["name", "n"], rows, "latex")
