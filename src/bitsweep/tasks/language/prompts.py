"""A language model's prompt as tokens, and the tokens that it generates as text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bitsweep.results.model import Chat

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def prompt_tokens(tokenizer: Any, prompt: str, chat: Chat | None) -> list[int]:
    """With a `chat`, the prompt is a user's message in its template."""
    if not chat:
        return list(tokenizer.encode(prompt).ids)
    from transformers.utils.chat_template_utils import render_jinja_template

    conversation: Any = [{"role": "user", "content": prompt}]
    options: dict[str, Any] = {"chat_template": chat.template, "add_generation_prompt": True}
    text = render_jinja_template([conversation], **options, **chat.tokens)[0][0]
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def text_pieces(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that the tokens add to the prompt, each piece as soon as its characters are whole.

    tokenizers' DecodeStream repeats a prompt that ends in U+FFFD, and drops a text's last bytes.
    """
    # Whether a word starts with a space depends on the tokens before it.
    before, waiting = list(prompt), list[int]()

    def added() -> str:
        return str(tokenizer.decode(before + waiting)[len(tokenizer.decode(before)) :])

    for token in tokens:
        waiting.append(token)
        piece = added()
        if piece and not piece.endswith(_UNFINISHED):
            yield piece
            before, waiting = waiting, []
    yield added()
