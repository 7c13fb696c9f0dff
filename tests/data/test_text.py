"""A long text is read only as far as it is used."""

import pytest
import tokenizers

from bitsweep.support.errors import BitsweepError
from helpers.data import describe, inputs_for

ALPHABET = "0123456789 \né€"
LENGTH = 64
TEXT = "".join(f"{n}é {n}€\n" for n in range(130_000))
"""Over 2 MB, and no window occurs twice."""


@pytest.fixture
def info(tmp_path):
    characters = tokenizers.models.BPE({each: i for i, each in enumerate(f"{ALPHABET}?")}, [])
    characters.unk_token = "?"
    tokenizer = tokenizers.Tokenizer(characters).to_str()
    return describe(tmp_path, 2, (LENGTH,), "int64", tokenizer, text="causal")


def windows(info, text=TEXT, name="evaluation", encoding="utf-8", **settings):
    (path := info.with_name("a.txt")).write_text(text, encoding)
    inputs = inputs_for(info, name, path, **settings)
    return ["".join(f"{ALPHABET}?"[token] for token in window) for window in inputs.samples.items]


def test_a_few_windows_never_read_the_whole_file(info, monkeypatch):
    monkeypatch.setattr("bitsweep.data.text.read_typed_text", None)
    places = sorted(map(TEXT.index, windows(info, count=8)))
    assert len(set(places)) == 8 and places[-1] - places[0] > len(TEXT) / 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_passages_are_cut_between_characters(info, encoding):
    found = windows(info, TEXT, encoding=encoding, count=40)
    assert len(found) == 40 and all(len(each) == LENGTH and each in TEXT for each in found)


def test_calibration_and_scoring_share_no_text(info):
    calibrating, scored = (
        sorted(map(TEXT.index, windows(info, name=name, count=150, pooled=True)))
        for name in ("calibration", "evaluation")
    )
    assert len(set(calibrating)) == len(set(scored)) == 150
    assert min(abs(one - other) for one in calibrating for other in scored) >= LENGTH


def test_more_tokens_than_the_limit_are_refused_with_the_setting(info):
    with pytest.raises(BitsweepError, match=r"limit is 16,777,216\. Set dataset\.limit to at most"):
        windows(info, TEXT * 10)


def test_a_text_is_identified_by_its_tokens(info, tmp_path):
    def digest(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return inputs_for(info, path=tmp_path / name).digest

    short = TEXT[:1000]
    assert digest("a.txt", short) == digest("b.txt", short.replace("\n", "\r\n"))
    assert digest("a.txt", short) != digest("a.txt", short.replace("7", "8"))
