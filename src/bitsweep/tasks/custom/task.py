"""Scores a model by the `bitsweep.Task` that its file names with `_target_`."""

import math
import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field, ValidationError

from bitsweep.data.arrays import read_raw_labels
from bitsweep.data.inputs import Inputs
from bitsweep.data.kinds.array import ArraySamples
from bitsweep.data.sentences.settings import TextOptions
from bitsweep.results.accuracy import Accuracy, MetricTerms
from bitsweep.results.summary import SummaryRow
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line, log
from bitsweep.support.user_code import loading
from bitsweep.support.user_files import watching
from bitsweep.tasks.custom import user_task
from bitsweep.tasks.metric import user_metric
from bitsweep.tasks.signal import Signal
from bitsweep.tasks.statistics import bootstrap_interval, resamples
from bitsweep.tasks.task import Arrays, one_input

_NAME = re.compile(r"[^\W\d][\w@. -]{0,39}")
_TAKEN = {*SummaryRow.model_fields, *SummaryRow.model_computed_fields}


class CustomOptions(TextOptions):
    """Any further key is an argument of the class."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class Custom(Signal):
    name, Options = "custom", CustomOptions
    metrics = ()

    def __init__(self, inputs: Inputs, reference: Sequence[int] = ()) -> None:
        super().__init__(inputs, reference)
        options = inputs.model.task.options if inputs.model.task else {}
        self._target, self._user = options["_target_"], _instantiated(options)
        self._terms = _terms(self._user, self._target)
        self.metric = user_metric(self._user.name, self._terms)
        self._names, self._labels = inputs.names, _labels(inputs)
        self._values: list[list[float]] = []

    def add(self, indices: Sequence[int], given: Arrays, got: Arrays, expected: Arrays) -> None:
        super().add(indices, given, got, expected)
        model = self.inputs.model

        def value(outputs: Arrays, row: int, index: int) -> float:
            # Each call gets copies, as the user's code may work in place.
            inputs = list(map(np.array, one_input(model.inputs, given, row)))
            scored, floats = (
                list(map(np.array, one_input(model.outputs, side, row)))
                for side in (outputs, expected)
            )
            sample = user_task.Sample(self._names[index], inputs, floats, self._labels[index])
            return self._number(lambda: self._user.value(scored, sample), f"value on {sample.name}")

        for row, index in enumerate(indices):
            self._values.append([value(side, row, index) for side in (got, expected)])
            if not math.isfinite(floats := self._values[-1][1]):
                raise BitsweepError(
                    f"{self._target} gives {floats} for the float model on {self._names[index]}. "
                    "Its value must be a finite number."
                )

    def score(self, result: Accuracy) -> None:
        super().score(result)
        both = np.transpose(self._values)
        ours, floats = map(self._total, both)
        if not math.isfinite(ours):
            result.is_broken = True
            return
        if type(self._user).total is user_task.Task.total:
            self.metric.fill_mean(result, *both)
        else:
            draws = resamples(len(self._values))
            changes = [self._total(both[0][draw]) - self._total(both[1][draw]) for draw in draws]
            has_interval = len(self._values) > 1 and np.isfinite(changes).all()
            self.metric.fill(
                result, ours, floats, bootstrap_interval(changes) if has_interval else None
            )
        result.metric_terms = self._terms
        if floats or self._terms.tolerance is not None:
            result.judged_by = (self.metric.name,)
        else:
            result.doubt = (
                f"the float model's {self.metric.title} is 0, so no share of it can be a limit: "
                f"give {self._target} a `tolerance`"
            )

    def _total(self, values: np.ndarray) -> float:
        return self._number(lambda: self._user.total(values.copy()), "total")

    def _number(self, call: Callable[[], float], what: str) -> float:
        try:
            with watching():
                return float(np.asarray(call()).item())
        except Exception as error:
            log.info("%s failed", self._target, exc_info=True)
            raise BitsweepError(
                f"{self._target} gave no single number as its {what}: {type(error).__name__}: "
                f"{last_line(error)}"
            ) from error


def _instantiated(options: dict[str, Any]) -> user_task.Task:
    arguments = {
        key: value for key, value in options.items() if key not in TextOptions.model_fields
    }
    with loading(target := arguments.pop("_target_")):
        task = pkgutil.resolve_name(target)(**arguments)
    if not isinstance(task, user_task.Task):
        raise BitsweepError(f"{target} must be a subclass of bitsweep.Task.")
    return task


def _terms(task: user_task.Task, target: str) -> MetricTerms:
    name = getattr(task, "name", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name in _TAKEN:
        raise BitsweepError(
            f"{target}.name is {name!r}. Set it to a word of up to 40 letters, digits and "
            "underscores, such as 'dice', that is not a column of the summary."
        )
    try:
        return MetricTerms(
            title=name.replace("_", " "),
            unit=task.unit,
            direction=1 if task.higher_is_better else -1,
            tolerance=task.tolerance,
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise BitsweepError(f"{target}.{first['loc'][0]}: {first['msg']}.") from error


def _labels(inputs: Inputs) -> Sequence[Any]:
    if isinstance(inputs.samples, ArraySamples):
        labels = read_raw_labels(inputs.samples.path, inputs.model)
        if labels is not None:
            return [labels[row] for row in inputs.samples.items]
    return inputs.raw_labels or [None] * len(inputs)
