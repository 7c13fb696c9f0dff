"""Samples that are windows of tokens, cut from running text to the model's length."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bitsweep.data.images.image_set import digest_of
from bitsweep.data.kinds.kind import DrawRequest, SampleKind
from bitsweep.data.samples import Samples
from bitsweep.data.sentences.encode import require_vocabulary
from bitsweep.data.text import draw_windows
from bitsweep.data.tokens import token_arrays, token_count
from bitsweep.results.inputs import InputList
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError


class WindowSamples(Samples):
    """An item is a window's token ids."""

    kind: str = "window"
    items: tuple[tuple[int, ...], ...] = ()

    def names(self) -> list[str]:
        return [f"window {index}" for index in range(len(self.items))]

    def encode(self, model: ModelInfo, indices: Sequence[int]) -> list[list[np.ndarray]]:
        return [token_arrays(model.inputs, self.items[index]) for index in indices]


class WindowKind(SampleKind):
    form, samples = "text", WindowSamples

    def reads(self, path: str) -> bool:
        return Path(path).suffix.lower() == ".txt"

    def fits(self, request: DrawRequest) -> bool:
        model = request.model
        # Export knows neither the outputs nor the task, which may yet name a tokenizer.
        is_known = bool(model.outputs) or model.takes_images
        if not request.tokenizer and is_known and request.form in (self.form, "table"):
            fix = (
                "Give images or an .npz" if model.takes_images else "Set task.tokenizer in its file"
            )
            raise BitsweepError(f"The model has no tokenizer for {request.split.path}. {fix}.")
        return bool(request.tokenizer)

    def draw(self, request: DrawRequest) -> InputList:
        model, split = request.model, request.split
        path = split.path if request.form == self.form else None
        length = token_count(model.at_optimal_shapes())
        windows = tuple(draw_windows(path, request.tokenizer, length, split))
        require_vocabulary(model, windows)
        is_ignored = split.path and not path
        return InputList(
            model=model,
            samples=WindowSamples(items=windows),
            dataset=Path(path).name if path else "bundled text",
            notes=("takes text, so the images of the data set are not used",) if is_ignored else (),
            digest=digest_of(windows),
        )
