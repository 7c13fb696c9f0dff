"""Text as people save it: UTF-8, UTF-16 with its mark, or Windows' code page."""

from pathlib import Path

from bs4.dammit import UnicodeDammit


def read_typed_text(path: Path) -> str:
    return decode_typed_text(path.read_bytes())


def decode_typed_text(data: bytes) -> str:
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
