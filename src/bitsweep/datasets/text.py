"""A text, cut into windows of tokens for a language model or a text encoder."""

from __future__ import annotations

from pathlib import Path

from bitsweep.errors import BitsweepError
from bitsweep.files import read_typed_text

_BUNDLED = Path(__file__).with_name("prose.txt")


def token_windows(path: str | None, tokenizer_json: str, length: int) -> list[tuple[int, ...]]:
    """Whole windows only, each with the special tokens that the model expects."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    text = "\n".join(read_typed_text(Path(path or _BUNDLED)).splitlines())
    whole = tokenizer.encode(text, add_special_tokens=False)
    whole.truncate(length - tokenizer.num_special_tokens_to_add(False))
    first = tokenizer.post_process(whole)
    windows = [tuple(each.ids) for each in (first, *first.overflowing) if len(each) == length]
    if not windows:
        raise BitsweepError(
            f"{path or 'The bundled text'} has fewer than the {length} tokens that the model "
            "takes. Set dataset.path to a longer .txt file."
        )
    return windows
