"""data/MODEL/SPLIT.json: the inputs that calibrate, score or check a model."""

from typing import Any

from pydantic import ConfigDict, SerializeAsAny

from bitsweep.results.model import ModelInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.results.record import Document, Fields, Result


class SampleList(Fields):
    """The `kind` says what the `items` are, and which further keys its encoder needs."""

    model_config = ConfigDict(extra="allow")

    kind: str
    items: tuple[Any, ...] = ()
    preprocessing: Preprocessing | None = None


class InputList(Fields):
    """`row_labels` are the right outputs' indices, and `raw_labels` the data's words for them.

    `annotations` is the path of the data set that holds the samples' boxes or masks, and
    `encoding` that of its text files.
    `digest` is a hash of their content and labels, however their files are called or packed.
    `calibration_notes` are on data that only calibrates, for the rows that it calibrates.
    """

    model: ModelInfo
    samples: SerializeAsAny[SampleList]
    dataset: str = ""
    notes: tuple[str, ...] = ()
    calibration_notes: tuple[str, ...] = ()
    annotations: str = ""
    encoding: str = "utf-8"
    row_labels: tuple[int, ...] = ()
    raw_labels: tuple[str, ...] = ()
    digest: str = ""

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self.samples.preprocessing


def _tag_samples(document: Document) -> None:
    """Format 1 had a key for each kind of sample, and filled one of them."""
    inputs = document["inputs"]
    padding = inputs.get("padding", {"token_id": inputs.get("pad_id", 0)})
    by_key = {
        "images": {"kind": "image", "preprocessing": inputs.get("preprocessing")},
        "rows": {"kind": "array", "path": inputs.get("arrays")},
        "sentences": {"kind": "text", "padding": padding},
        "tokens": {"kind": "window"},
        "seeds": {"kind": "seeded"},
    }
    key = next(filter(inputs.get, by_key), "seeds")
    inputs["samples"] = by_key[key] | {"items": inputs.get(key, ())}


class DrawnInputs(Result):
    """Only the split `check` has the `tokenizer`, for the library. It is set to pad and cut."""

    MIGRATIONS = (_tag_samples,)

    count: int
    inputs: InputList
    tokenizer: str | None = None
