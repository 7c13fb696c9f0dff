"""Users' text files. They are UTF-8, unless a byte order mark or a setting states otherwise."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import webencodings

from bitsweep.support.errors import BitsweepError

UTF8 = "utf-8"
_LONGEST_MARK = 3
_CUT_CHARACTER = {
    UTF8: re.compile(rb"\A[\x80-\xbf]{1,3}"),
    "utf-16le": re.compile(rb"\A.[\xdc-\xdf]", re.DOTALL),
    "utf-16be": re.compile(rb"\A[\xdc-\xdf].", re.DOTALL),
}
# In Shift-JIS, GBK and Big5, only a byte below "0" is sure to be a whole character.
_CUT_IN_A_CODE_PAGE = re.compile(rb"\A[\x30-\xff]+")
_stated: ContextVar[tuple[str, str | None]] = ContextVar("encoding", default=(UTF8, None))


@contextmanager
def stated_encoding(encoding: str, key: str) -> Iterator[None]:
    """Files that are read inside are in `encoding`, which the configuration's `key` gave."""
    token = _stated.set((encoding, key))
    try:
        yield
    finally:
        _stated.reset(token)


def require_encoding(name: str) -> str:
    if not webencodings.lookup(name):
        raise ValueError("it is no known encoding. Write one such as cp1252, shift_jis or gbk")
    return name


def read_typed_text(path: Path) -> str:
    return decode_typed_text(path.read_bytes(), path)


def decode_typed_text(data: bytes, source: Path | str) -> str:
    try:
        return str(webencodings.decode(data, _stated.get()[0], "strict")[0])
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise _invalid(f"{source}, line {line}", error) from None


def read_passage(path: Path, start: int, size: int) -> str:
    """The whole characters in `size` bytes from `start`, which is even."""
    with path.open("rb") as file:
        head = file.read(_LONGEST_MARK)
        file.seek(start)
        data = file.read(size)
        is_last = not file.read(1)
    encoding = webencodings.decode(head, _stated.get()[0])[1]
    whole = _CUT_CHARACTER.get(encoding.name, _CUT_IN_A_CODE_PAGE).sub(b"", data) if start else data
    try:
        text = encoding.codec_info.incrementaldecoder().decode(whole, is_last)
    except UnicodeDecodeError as error:
        line = _line_at(path, start + len(data) - len(whole) + error.start, encoding)
        raise _invalid(f"{path}, line {line}", error) from None
    return str(text).removeprefix("\ufeff")


def _line_at(path: Path, offset: int, encoding: webencodings.Encoding) -> int:
    decoder, line = encoding.codec_info.incrementaldecoder("replace"), 1
    with path.open("rb") as file:
        while chunk := file.read(min(2**20, offset - file.tell())):
            line += decoder.decode(chunk).count("\n")
    return line


def _invalid(place: str, error: UnicodeDecodeError) -> BitsweepError:
    key = _stated.get()[1]
    other = f", or state its encoding, as in {key}=cp1252" if key else ""
    return BitsweepError(
        f"{place} is not valid {error.encoding}, at the byte 0x{error.object[error.start]:02x}. "
        f"Save the file as UTF-8{other}."
    )
