"""A text, cut into windows of tokens for a language model or a text encoder."""

import math
import re
from collections.abc import Callable
from pathlib import Path

from bitsweep.data.draw import draw_indices
from bitsweep.data.sentences.tokenizer import plain_tokenizer
from bitsweep.data.settings import Split
from bitsweep.support.errors import BitsweepError
from bitsweep.support.text import read_passage, read_typed_text

BUNDLED = Path(__file__).with_name("prose.txt")
_WHOLE_UP_TO = 2**21
"""In bytes. A tokenizer needs a hundred times the size of what it is given."""
_PASSAGE_TOKENS, _PASSAGE_BYTES_PER_TOKEN = 128, 128
"""A passage then holds about thirty windows, so little is lost at its end."""
MOST_TOKENS = 2**24
_SHORT_POOL_SHARE = 3
_CUT_WORD = re.compile(r"\A\S{1,32}")
_Window = tuple[int, ...]


def draw_windows(path: str | None, tokenizer_json: str, length: int, split: Split) -> list[_Window]:
    """Of a long text, only the passages that the windows come from are read."""
    if path and Path(path).stat().st_size > _WHOLE_UP_TO:
        return _from_passages(Path(path), _cutter(tokenizer_json, length), length, split)
    windows = token_windows(path, tokenizer_json, length)
    pooled = split if path else split.model_copy(update={"pooled": True})
    return [windows[i] for i in sorted(draw_indices(len(windows), pooled, _SHORT_POOL_SHARE))]


def token_windows(path: str | None, tokenizer_json: str, length: int) -> list[_Window]:
    """Whole windows only, each with the special tokens that the model expects."""
    text = read_typed_text(Path(path)) if path else BUNDLED.read_text("utf-8")
    if windows := _cutter(tokenizer_json, length)(text):
        return windows
    raise _too_short(path or "The bundled text", length)


def _too_short(name: object, length: int) -> BitsweepError:
    return BitsweepError(
        f"{name} has fewer than the {length} tokens that the model takes. Set dataset.path to a "
        "longer .txt file."
    )


def _cutter(tokenizer_json: str, length: int) -> Callable[[str], list[_Window]]:
    tokenizer = plain_tokenizer(tokenizer_json)

    def cut(text: str) -> list[_Window]:
        whole = tokenizer.encode("\n".join(text.splitlines()), add_special_tokens=False)
        whole.truncate(length - tokenizer.num_special_tokens_to_add(False))
        first = tokenizer.post_process(whole)
        return [
            tuple(window.ids) for window in (first, *first.overflowing) if len(window) == length
        ]

    return cut


def _from_passages(
    path: Path, cut: Callable[[str], list[_Window]], length: int, split: Split
) -> list[_Window]:
    """The splits share no passage, and the windows come from as many passages as they can."""
    size = min(max(length, _PASSAGE_TOKENS) * _PASSAGE_BYTES_PER_TOKEN, _WHOLE_UP_TO // 2)
    passages = math.ceil(path.stat().st_size / size)
    order = draw_indices(passages, split.model_copy(update={"count": None}))
    count = split.count or MOST_TOKENS
    share = math.ceil(count / len(order))
    taken: list[_Window] = []
    spare: list[_Window] = []
    for done, index in enumerate(order, 1):
        windows = cut(_passage(path, index * size, size))
        taken += windows[:share]
        spare += windows[share:][: count - len(spare)]
        # The passages so far tell how long the text is, so a refusal need not wait for the rest.
        expected = min(count, (len(taken) + len(spare)) * len(order) // done) * length
        if expected > MOST_TOKENS:
            key = "calibration.count" if split.name == "calibration" else "dataset.limit"
            raise BitsweepError(
                f"{path} would give about {expected:,} tokens, and the limit is "
                f"{MOST_TOKENS:,}. Set {key} to at most {MOST_TOKENS // length:,} windows."
            )
        if len(taken) >= count:
            break
    if not taken:
        raise _too_short(f"Each passage of {size:,} bytes in {path}", length)
    return [*taken, *spare][:count]


def _passage(path: Path, start: int, size: int) -> str:
    """From its first whole word."""
    text = read_passage(path, start, size)
    return _CUT_WORD.sub("", text) if start else text
