"""The keys of a `task` that say how its texts are read."""

from typing import Self

from pydantic import Field

from bitsweep.results.task import StatedTask
from bitsweep.support.settings import Settings, Several


class TokenizerOption(Settings):
    """For an ONNX file: hf:NAME, a tokenizer.json, or the folder that holds one."""

    tokenizer: str | None = None


class TextOptions(TokenizerOption):
    """`text` and `label` are columns, by title or by position from 1."""

    text: Several[str] = Field((), max_length=2)
    label: str | None = None

    @classmethod
    def of(cls, task: StatedTask | None) -> Self:
        options = task.options if task else {}
        return cls(**{key: options[key] for key in cls.model_fields if key in options})
