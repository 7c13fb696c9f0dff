"""What every stored record shares: a format number, and the way up from older ones."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import installed_version, write_text
from bitsweep.targets.hardware import Hardware, describe_hardware

Document = dict[str, Any]
"""A record as JSON gave it, before it is known to be whole."""
_LIBRARIES = (
    *("bitsweep", "apache-tvm", "onnx", "onnxruntime", "openvino"),
    *("numpy", "pillow", "timm", "torch", "torchvision", "transformers"),
)


class NewerFormatError(BitsweepError):
    """A later release wrote the file."""


class Fields(BaseModel):
    """A record, or a part of one. Keys that a later release adds to its format are passed over."""

    model_config = ConfigDict(defer_build=True)


class Record(Fields):
    """`MIGRATIONS[n]` edits a document of format n + 1 into the next, so they count the formats."""

    MIGRATIONS: ClassVar[Sequence[Callable[[Document], None]]] = ()

    @classmethod
    def format(cls) -> int:
        return len(cls.MIGRATIONS) + 1

    @classmethod
    def parse(cls, text: str | bytes, source: Path) -> Self:
        """Raises ValueError if the text is no such record."""
        try:
            version = int((document := json.loads(text))["format"])
            if version > cls.format():
                raise NewerFormatError(
                    f"{source} has format {version}, and this release reads up to {cls.format()}: "
                    "it needs a newer bitsweep. Upgrade, or use another folder."
                )
            for migrate in cls.MIGRATIONS[version - 1 :]:
                migrate(document)
        except (LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise ValueError(f"it lacks a part: {error}") from error
        return cls.model_validate(document)

    def as_json(self, indent: int | None = None) -> str:
        """A figure that the step never set is left out."""
        unset = {name for name, value in self if value is None} - self.model_fields_set
        # pydantic's own JSON would turn an infinite perplexity into null.
        return json.dumps({"format": self.format()} | self.model_dump(exclude=unset), indent=indent)


def _versions() -> dict[str, str | None]:
    return {name: installed_version(name) for name in _LIBRARIES}


class Result(Record):
    """A step's JSON file, with what it was asked for and where it ran."""

    settings: Document
    hardware: Hardware = Field(default_factory=describe_hardware)
    versions: dict[str, str | None] = Field(default_factory=_versions)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_bytes(), path)
        except ValueError as error:
            cause = str(error)
            if isinstance(error, ValidationError):
                first = error.errors()[0]
                cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise BitsweepError(
                f"{path} is damaged ({cause}). Delete it and run the sweep again."
            ) from error

    def write(self, path: Path) -> None:
        write_text(path, self.as_json(indent=1) + "\n")


class Outcome(Result):
    """Of a step that runs a model. Unless `status` is ok, `reason` says why it has no figures."""

    status: Literal["ok", "emulated", "compiled"] = "ok"
    reason: str | None = None
    notes: Sequence[str] = ()


class Skipped(TypedDict):
    status: Literal["emulated", "compiled"]
    reason: str
