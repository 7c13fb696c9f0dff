import random

import pytest

from bitsweep.support.errors import BitsweepError
from bitsweep.support.text import decode_typed_text, read_passage, stated_encoding

IN_THEIR_CODE_PAGES = {
    "cp1252": "très “naïve” €5",
    "cp1251": "очень хорошо",
    "shift_jis": "とても良い 表示",
    "gbk": "非常好 电影",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["café.jpg 7\n", "é", '<meta charset="koi8-r"> é'])
def test_unicode_reads_the_same_however_it_was_saved(text, encoding):
    assert decode_typed_text(text.encode(encoding), "a.txt") == text


@pytest.mark.parametrize("damage", [b"\xff", "è".encode()[:1]])
def test_one_bad_byte_is_named_by_its_line_and_never_changes_the_other_lines(damage):
    with pytest.raises(BitsweepError, match=r"avis\.csv, line 3 is not valid utf-8"):
        decode_typed_text("très bien\ntrès mal\ntr".encode() + damage, "avis.csv")


@pytest.mark.parametrize(("encoding", "text"), IN_THEIR_CODE_PAGES.items())
def test_a_code_page_is_refused_until_it_is_stated(encoding, text):
    data = f"text\n{text}".encode(encoding)
    with (
        stated_encoding("utf-8", "dataset.encoding"),
        pytest.raises(BitsweepError, match=r"line 2 .* dataset\.encoding="),
    ):
        decode_typed_text(data, "a.csv")
    with stated_encoding(encoding, "dataset.encoding"):
        assert decode_typed_text(data, "a.csv") == f"text\n{text}"


@pytest.mark.parametrize(
    ("encoding", "phrase"),
    [*IN_THEIR_CODE_PAGES.items(), ("utf-8", "é😀語"), ("utf-8-sig", "é語"), ("utf-16", "é😀語")],
)
def test_any_passage_is_a_part_of_the_text(tmp_path, encoding, phrase):
    text = "\n".join(f"{phrase}{number}" for number in range(300))
    (path := tmp_path / "book.txt").write_bytes(text.encode(encoding))
    draw = random.Random(0)
    with stated_encoding(encoding if encoding in IN_THEIR_CODE_PAGES else "utf-8", "key"):
        for start in [0, *(2 * draw.randrange(900) for _ in range(100))]:
            passage = read_passage(path, start, draw.randrange(100, 120))
            assert len(passage) > 20 and passage in text


def test_a_bad_byte_in_a_passage_is_named_by_its_line_in_the_file(tmp_path):
    (path := tmp_path / "book.txt").write_bytes("très\n".encode() * 500 + b"\xff\n" * 10)
    with pytest.raises(BitsweepError, match="line 501 is not valid"):
        read_passage(path, 2900, 110)
