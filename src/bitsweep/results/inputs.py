"""data/MODEL/SPLIT.json: the inputs that calibrate, score or check a model."""

from typing import Any, Literal

from bitsweep.results.model import ModelInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.results.record import Fields, Result


class Padding(Fields):
    """What fills a text up to the model's length, and on which side."""

    token_id: int = 0
    type_id: int = 0
    side: Literal["left", "right"] = "right"


class InputList(Fields):
    """One of: `images` with their `preprocessing`, the `seeds` of random inputs, `rows` of the
    .npz file `arrays`, windows of `tokens`, or `sentences` with their `padding`.

    `row_labels` are the right outputs' indices, and `raw_labels` the data's own words for them.
    `annotations` is the path of the data set that holds the images' boxes or masks, and
    `encoding` that of its text files.
    `digest` is a hash of their content and labels, however their files are called or packed.
    `calibration_notes` are on data that only calibrates, for the rows that it calibrates.
    """

    model: ModelInfo
    dataset: str
    notes: tuple[str, ...] = ()
    calibration_notes: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    images: tuple[tuple[Any, ...], ...] = ()
    annotations: str = ""
    encoding: str = "utf-8"
    seeds: tuple[int, ...] = ()
    arrays: str = ""
    rows: tuple[int, ...] = ()
    row_labels: tuple[int, ...] = ()
    tokens: tuple[tuple[int, ...], ...] = ()
    sentences: tuple[tuple[Any, ...], ...] = ()
    padding: Padding = Padding()
    raw_labels: tuple[str, ...] = ()
    digest: str = ""


class DrawnInputs(Result):
    """Only the split `check` has the `tokenizer`, for the library. It is set to pad and cut."""

    count: int
    inputs: InputList
    tokenizer: str | None = None
