"""Texts as a model's inputs, for the sweep and for `predict` alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bitsweep.data.images.image_set import left_out
from bitsweep.data.samples import Samples
from bitsweep.data.sentences.tokenizer import fitted_tokenizer
from bitsweep.data.tokens import (
    Padding,
    Sentence,
    ids_index,
    length_range,
    token_arrays,
    token_count,
    token_mask,
)
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError
from bitsweep.support.tables import shortened

_LONGEST_NAME = 80
_MOST_CHARACTERS_A_TOKEN = 100
"""Of a text that is longer than this allows, the tokenizer sees only the end that is kept."""


class TextSamples(Samples):
    kind: str = "text"
    items: tuple[Sentence, ...] = ()
    padding: Padding = Padding()

    def names(self) -> list[str]:
        return [sentence.name for sentence in self.items]

    def encode(self, model: ModelInfo, indices: Sequence[int]) -> list[list[np.ndarray]]:
        sentences, length = [self.items[index] for index in indices], None
        if self.has_variable_lengths(model):
            length = max(length_range(model)[0], *(len(sentence.ids) for sentence in sentences))
        return [
            token_arrays(model.inputs, sentence.ids, sentence.types, self.padding, length)
            for sentence in sentences
        ]

    def has_variable_lengths(self, model: ModelInfo) -> bool:
        return 1 in model.inputs[0].open_axes and not self.is_resized

    def real_tokens(
        self, model: ModelInfo, indices: Sequence[int], batch: Sequence[np.ndarray]
    ) -> np.ndarray:
        counts = [len(self.items[index].ids) for index in indices]
        return np.array([token_mask(count, batch[0].shape[1], self.padding) for count in counts])

    def texts(self, index: int) -> tuple[str, ...]:
        return self.items[index].texts


def tokenize(
    model: ModelInfo, saved_tokenizer: str, samples: Sequence[tuple[str, tuple[str, ...]]]
) -> tuple[TextSamples, tuple[str, ...]]:
    """Each sample is a name with one text or two. The notes count those that were cut.

    Of a pair, the longer is cut first.
    """
    tokenizer, length = fitted_tokenizer(model, saved_tokenizer), token_count(model)
    padding, side = _padding_of(tokenizer), tokenizer.truncation["direction"]
    # The length to pad to may depend on the batch.
    tokenizer.no_padding()
    has_pairs = any(len(texts) > 1 for _, texts in samples)
    if length <= tokenizer.num_special_tokens_to_add(has_pairs):
        raise BitsweepError(f"The model takes only {length} tokens. Set longer `shapes`.")
    most = length * _MOST_CHARACTERS_A_TOKEN
    sentences, cut = [], []
    for name, whole in samples:
        texts = tuple(text[-most:] if side == "left" else text[:most] for text in whole)
        tokenizer.no_truncation()
        tokens = tokenizer.encode(*texts)
        if len(tokens) > length or texts != whole:
            tokenizer.enable_truncation(length, direction=side)
            tokens = tokenizer.encode(*texts)
            cut.append(shortened(name, _LONGEST_NAME))
        types = tuple(tokens.type_ids) if any(tokens.type_ids) else ()
        sentences.append(Sentence(name, texts, tuple(tokens.ids), types))
    require_vocabulary(model, [sentence.ids for sentence in sentences])
    if any(len(sentence.ids) < length for sentence in sentences):
        require_vocabulary(model, [[padding.token_id]])
    notes = left_out(cut, f"texts are cut to the {length} tokens that it takes")
    return TextSamples(items=tuple(sentences), padding=padding), notes


def _padding_of(tokenizer: Any) -> Padding:
    saved = tokenizer.padding
    return Padding(token_id=saved["pad_id"], type_id=saved["pad_type_id"], side=saved["direction"])


def require_vocabulary(model: ModelInfo, texts: Sequence[Sequence[int]]) -> None:
    span = model.inputs[ids_index(model)].span
    highest = max((max(ids, default=0) for ids in texts), default=0)
    if span and highest >= span:
        raise BitsweepError(
            f"The tokenizer gives the token {highest}, and the model knows only {span}. Set "
            "task.tokenizer to the model's own."
        )
