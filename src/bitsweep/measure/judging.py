"""Which scores mean something for a model and its data, and so may decide a recommendation."""

from __future__ import annotations

import numpy as np

from bitsweep.datasets.inputs import Inputs
from bitsweep.measure.scores import interval, percent
from bitsweep.settings import Report

SAME_ANSWER = "the float model gives the same answer to nearly every input"
_NOT_KNOWN = "nothing shows that its outputs are classes"
_LEAST_SKILL = 0.1
"""The share of the way from chance to a perfect score below which a model is guessing."""


def why_not_classes(inputs: Inputs, answers: np.ndarray) -> str | None:
    """Why a changed class says nothing about quality. `answers` are the float model's classes."""
    is_borne_out = inputs.labels is not None and not near_chance(inputs, answers)
    if not (is_stated_classifier(inputs) or is_borne_out):
        return _NOT_KNOWN
    return SAME_ANSWER if is_constant(np.unique(answers, return_counts=True)[1]) else None


def is_stated_classifier(inputs: Inputs) -> bool:
    """By its library, its last operator, or a user who names the output of the first class."""
    how = inputs.preprocessing
    is_named = how is not None and how.first_class is not None
    return bool(inputs.model.classes) and (inputs.model.is_classifier or is_named)


def near_chance(inputs: Inputs, answers: np.ndarray) -> str | None:
    """The note for a float model that does hardly better than guessing."""
    if (labels := inputs.labels) is None or not inputs.model.classes:
        return None
    hits, chance = answers == labels, 100 / inputs.model.classes
    if interval(hits)[0] > chance and percent(hits) >= chance + _LEAST_SKILL * (100 - chance):
        return None
    return (
        f"the float model's top-1 of {percent(hits):.1f} on {len(hits)} inputs is near chance "
        f"({chance:.2g}), so no recommendation rests on it: check the labels and the preprocessing"
    )


def is_constant(counts: np.ndarray) -> bool:
    """Whether always giving the commonest answer would keep the usual limit."""
    return bool(counts.max(initial=0) >= Report().accuracy_limit * counts.sum())
