"""Every link in the README, the changelog and docs/ leads to a file, and to a heading in it."""

import pytest

from helpers.docs import PAGES, broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `int8` row's size, in MB\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[fine](#top) [fine](other.md#the-int8-rows-size-in-mb) [outside](https://example.org/a#b)\n"
        "`[code](code.md)` [no such\nfile](gone.md) ![picture](gone.png)\n"
        "[no heading](#bottom) [only in code](other.md#comment)\n"
    )
    assert broken_links(page) == ["gone.md", "gone.png", "#bottom", "other.md#comment"]
