"""Which scores mean something for a model and its data, and so may decide a recommendation."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from bitsweep.datasets.inputs import Inputs
from bitsweep.measure.scores import interval, percent
from bitsweep.models.info import ModelInfo
from bitsweep.settings import Report

_LEAST_SKILL = 0.1
"""The share of the way from chance to a perfect score below which a model is guessing."""
_NOT_KNOWN = (
    "is not scored as a classifier, as nothing shows that its outputs are classes: if they are, "
    "end the model in a Softmax or give labels in an .npz"
)
_SAME_ANSWER = "the float model gives nearly every input the same class, so agreement shows little"


@dataclass(frozen=True)
class Judgement:
    """`measures` name the scores that a row must keep. `doubt` is on one that was set aside."""

    measures: tuple[str, ...]
    has_classes: bool = False
    doubt: str | None = None
    notes: tuple[str, ...] = ()


def judge(inputs: Inputs, answers: np.ndarray) -> Judgement:
    """`answers` are the places of the float model's highest scores, if it has a vector of them."""
    model = inputs.model
    if not model.classes:
        return Judgement(_by_outputs(model))
    doubt = near_chance(inputs, answers)
    if inputs.labels is not None and not doubt:
        return Judgement(("top1",), True, notes=_unjudged_outputs(model))
    if not is_known_classifier(inputs):
        return Judgement(_by_outputs(model), doubt=doubt, notes=() if doubt else (_NOT_KNOWN,))
    # Always giving the commonest answer would keep the usual limit.
    if np.unique(answers, return_counts=True)[1].max() >= Report().accuracy_limit * len(answers):
        return Judgement(_by_outputs(model), True, doubt, (_SAME_ANSWER,))
    notes = _unjudged_outputs(model)
    if not is_stated_classifier(inputs):
        notes += (f"is taken for an ImageNet classifier, as it has {model.classes} outputs",)
    return Judgement(("agreement",), True, doubt, notes)


def judge_text(model: ModelInfo, perplexity: float) -> Judgement:
    """By the float model's `perplexity`. An even guess gives the size of the vocabulary."""
    vocabulary = model.outputs[0].shape[-1]
    if math.log(perplexity) <= (1 - _LEAST_SKILL) * math.log(vocabulary):
        return Judgement(("perplexity",))
    doubt = (
        f"the float model's perplexity of {perplexity:.0f} is no better than a guess among its "
        f"{vocabulary} tokens, so no recommendation rests on it: check the weights and the text"
    )
    return Judgement(_by_outputs(model), doubt=doubt)


def is_stated_classifier(inputs: Inputs) -> bool:
    """By its library, its last operator, or a user who names the output of the first class."""
    model, how = inputs.model, inputs.preprocessing
    is_named = how is not None and how.first_class is not None
    return bool(model.classes and (model.is_classifier or model.winner_among or is_named))


def is_known_classifier(inputs: Inputs) -> bool:
    return is_stated_classifier(inputs) or inputs.has_imagenet_order


def near_chance(inputs: Inputs, answers: np.ndarray) -> str | None:
    """The note for a float model that does hardly better than guessing."""
    if (labels := inputs.labels) is None or not (classes := inputs.model.classes):
        return None
    hits, chance = answers == labels, 100 / classes
    shares = np.bincount(labels, minlength=classes) / len(labels)
    if shares.max() < 1:
        # Where one class is common, the same answers in any order would often be right.
        chance = max(chance, 100 * float(shares[answers].mean()))
    score = f"the float model's top-1 of {percent(hits):.1f} on {len(hits)} inputs"
    if percent(hits) < chance + _LEAST_SKILL * (100 - chance):
        verdict, fix = "is near chance", "check the labels and the preprocessing"
    elif interval(hits)[0] <= chance:
        verdict, fix = "cannot be told from chance", "score more inputs"
    else:
        return None
    return f"{score} {verdict} ({chance:.3g}), so no recommendation rests on it: {fix}"


def _by_outputs(model: ModelInfo) -> tuple[str, ...]:
    kinds = {"agreement" if each.holds_labels else "snr_db" for each in model.outputs}
    return tuple(sorted(kinds))


def _unjudged_outputs(model: ModelInfo) -> tuple[str, ...]:
    others = [
        repr(each.name)
        for index, each in enumerate(model.outputs)
        if index != model.answer_output and not each.holds_labels and each.scores != model.classes
    ]
    return (f"is judged by its classes alone, not by {', '.join(others)}",) if others else ()
