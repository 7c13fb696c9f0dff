"""Which task decodes a library's outputs for a user, and each input's part of those."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bitsweep.data.images.encode import ImageSamples
from bitsweep.data.inputs import Inputs
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.tasks.classification.evidence import is_known_classifier
from bitsweep.tasks.classification.task import Classification
from bitsweep.tasks.table import task_of
from bitsweep.tasks.task import Task

Run = Callable[[list[np.ndarray]], list[np.ndarray]]


class SampleOutputs(NamedTuple):
    """One input's outputs, as if it had been a batch of its own, and where a text's tokens are."""

    outputs: list[np.ndarray]
    real_tokens: np.ndarray | None


def decoding_task(inputs: Inputs, preprocessing: Preprocessing | None) -> Task | None:
    """None for plain values. `preprocessing` is the library's."""
    if preprocessing:
        # Its outputs are decoded in one way, whether it was given images or their arrays.
        inputs = Inputs(model=inputs.model, samples=ImageSamples(preprocessing=preprocessing))
    task = task_of(inputs.model)
    if task.decodes:
        return task(inputs)
    # Any vector could be taken for the scores of classes, so something must show that it is.
    return Classification(inputs) if is_known_classifier(inputs) else None


def run_samples(run: Run, inputs: Inputs, batch: int) -> Iterator[SampleOutputs]:
    for number, (given, count) in enumerate(inputs.batches(batch)):
        outputs = run(given)
        masks = inputs.real_tokens(range(number * batch, number * batch + count), given)
        for row in range(count):
            yield SampleOutputs(
                [y[row : row + 1] if y.shape[:1] == (batch,) else y for y in outputs],
                None if masks is None else masks[row],
            )
