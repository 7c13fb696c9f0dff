"""What a draw of annotated images asks of the task that is scored on their boxes or masks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from bitsweep.data.annotated.annotated_set import AnnotatedSet
from bitsweep.data.images.image_set import Entry
from bitsweep.results.model import ModelInfo
from bitsweep.results.preprocessing import Preprocessing


@dataclass
class Labelling:
    """`model` holds what the data showed of it. `digests` are of the usable images' labels."""

    model: ModelInfo
    digests: dict[Entry, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class Labeller(ABC):
    """`no_labels` is the note for data that has none of the labels that it reads."""

    no_labels: ClassVar[str]
    data: AnnotatedSet
    model: ModelInfo
    preprocessing: Preprocessing

    @abstractmethod
    def labelled(self, entries: Sequence[Entry]) -> tuple[Sequence[Entry], Sequence[str]]:
        """The images that have labels, and notes on the labels and images that are left over."""

    @abstractmethod
    def pair(self, entries: Sequence[Entry]) -> Labelling:
        """Pairs the data's classes with the model's, and reads the labels of these images."""


def stating(model: ModelInfo, classes: tuple[str, ...], **options: object) -> ModelInfo:
    """The model as if its task had stated these classes and options."""
    task = model.task and model.task.model_copy(
        update={"classes": classes, "options": model.task.options | options}
    )
    return model.model_copy(update={"task": task, "class_names": classes})
