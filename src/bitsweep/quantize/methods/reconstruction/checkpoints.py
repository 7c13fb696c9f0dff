"""What each finished stage changed, so that a killed run goes on from there."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from bitsweep.quantize.state import QuantizedParameters
from bitsweep.support.files import atomically

_FOLDER = "reconstruction"


class Checkpoints:
    """Those beside `model_path` that were made under another `key` are removed."""

    def __init__(self, model_path: Path, key: str) -> None:
        self.folder = model_path.with_name(_FOLDER) / key
        self.folder.mkdir(parents=True, exist_ok=True)
        for other in set(self.folder.parent.iterdir()) - {self.folder}:
            shutil.rmtree(other)

    def _path(self, stage: int) -> Path:
        return self.folder / f"{stage}.npz"

    def has(self, stage: int) -> bool:
        return self._path(stage).exists()

    def save(
        self, stage: int, before: QuantizedParameters, after: QuantizedParameters, seconds: float
    ) -> None:
        arrays = {"seconds": np.array(seconds)}
        arrays["steps"] = np.array([how.scale for how in after.activations.values()])
        for index, (name, layer) in enumerate(after.layers.items()):
            if layer is not before.layers[name]:
                parts = vars(layer.weights) | {
                    "values": layer.weights.values.view(np.uint8),
                    "bias": layer.bias,
                }
                arrays |= {f"{index} {k}": x for k, x in parts.items() if isinstance(x, np.ndarray)}
        with atomically(self._path(stage)) as partial:
            np.savez(partial, allow_pickle=False, **arrays)

    def seconds(self) -> float:
        """Spent when the last stage was saved."""
        return max(
            (float(np.load(x)["seconds"]) for x in self.folder.glob("[0-9]*.npz")), default=0
        )

    def load(self, stage: int, before: QuantizedParameters) -> QuantizedParameters:
        arrays, layers = np.load(self._path(stage)), dict(before.layers)
        for index, (name, layer) in enumerate(before.layers.items()):
            if (values := arrays.get(f"{index} values")) is not None:
                scale, zero, bias = (arrays.get(f"{index} {x}") for x in ("scale", "zero", "bias"))
                values = values.view(layer.weights.values.dtype)
                weights = replace(layer.weights, values=values, scale=scale, zero=zero)
                layers[name] = replace(layer, weights=weights, bias=bias)
        steps = zip(before.activations.items(), arrays["steps"], strict=True)
        activations = {name: replace(how, scale=scale) for (name, how), scale in steps}
        return replace(before, layers=layers, activations=activations)


def remove_checkpoints(model_path: Path) -> None:
    shutil.rmtree(model_path.with_name(_FOLDER), ignore_errors=True)
