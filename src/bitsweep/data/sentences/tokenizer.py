"""A model's tokenizer, and what it makes of sentences."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bitsweep.data.sentences.settings import TextOptions
from bitsweep.data.tokens import Sentence, is_ids
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError, missing_extra
from bitsweep.support.files import installed_version
from bitsweep.support.steplog import last_line

_PADS = ("[PAD]", "<pad>", "<|pad|>")
_MOST_CHARACTERS_A_TOKEN = 100
"""Of a text that is longer than this allows, the tokenizer sees only the beginning."""


class Encoded(NamedTuple):
    """`cut` names the sentences that had more tokens than the model takes."""

    sentences: tuple[Sentence, ...]
    pad_id: int
    cut: list[str]


def tokenizer_file(name: str) -> Path:
    return Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)


def tokenizer_of(model: ModelInfo, brought: str | None) -> str | None:
    """The one that its task names, or else its library's, in the tokenizers library's JSON."""
    if not (name := TextOptions.of(model.task).tokenizer):
        return brought
    if not installed_version("transformers"):
        raise missing_extra("transformers", "Tokenizers")
    try:
        if name.startswith("hf:"):
            from transformers import AutoTokenizer

            return str(AutoTokenizer.from_pretrained(name[3:]).backend_tokenizer.to_str())
        from tokenizers import Tokenizer

        return str(Tokenizer.from_file(str(tokenizer_file(name))).to_str())
    # The tokenizers library raises no class of its own.
    except Exception as error:
        raise BitsweepError(
            f"task.tokenizer: {name} could not be loaded ({last_line(error)}). Give hf:NAME, or a "
            "tokenizer.json."
        ) from error


def token_count(model: ModelInfo) -> int:
    """The most that it takes, in each of its inputs."""
    shapes = {each.shape for each in model.inputs}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 2 or sum(map(is_ids, model.inputs)) != 1:
        given = ", ".join(f"{each.name} {list(each.shape)}" for each in model.inputs)
        raise BitsweepError(
            f"The model takes {given}. For text, it must take token ids of [1, LENGTH], and "
            "besides them only a mask and token types of that shape. Set its `shapes`, or give its "
            "inputs in an .npz."
        )
    name = model.inputs[0].open_axes.get(1)
    return model.ranges[name].high if name else shape[1]


def encode(model: ModelInfo, tokenizer_json: str, texts: Mapping[str, tuple[str, ...]]) -> Encoded:
    """`texts` are one or two for each name. Of a pair, the longer is cut first."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_str(tokenizer_json)
    length, pad_id = token_count(model), _pad_id(tokenizer)
    tokenizer.no_padding()
    if length <= tokenizer.num_special_tokens_to_add(any(len(t) > 1 for t in texts.values())):
        raise BitsweepError(f"The model takes only {length} tokens. Set longer `shapes`.")
    sentences, cut = [], []
    for name, whole in texts.items():
        parts = tuple(text[: length * _MOST_CHARACTERS_A_TOKEN] for text in whole)
        tokenizer.no_truncation()
        if len(tokens := tokenizer.encode(*parts)) > length:
            tokenizer.enable_truncation(length)
            tokens = tokenizer.encode(*parts)
            cut.append(name)
        types = tuple(tokens.type_ids) if any(tokens.type_ids) else ()
        sentences.append(Sentence(name, parts, tuple(tokens.ids), types))
    _require_vocabulary(model, max((max(each.ids, default=0) for each in sentences), default=0))
    return Encoded(tuple(sentences), pad_id, cut)


def _pad_id(tokenizer: Any) -> int:
    if tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    return int(next((each for each in map(tokenizer.token_to_id, _PADS) if each is not None), 0))


def _require_vocabulary(model: ModelInfo, highest: int) -> None:
    span = next(filter(is_ids, model.inputs)).span
    if span and highest >= span:
        raise BitsweepError(
            f"The tokenizer gives the token {highest}, and the model knows only {span}. Set "
            "task.tokenizer to the model's own."
        )
