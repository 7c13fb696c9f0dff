"""One layer's kernel at each width, timed in turns: 3x3, 256 channels, 14x14.

    python benchmarks/bit_serial.py

Each has the algorithm that the cost model chooses. A bit-serial one's time includes splitting the
input into planes.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import common
import onnx
from common import export_checked

from bitsweep.data.inputs import Inputs
from bitsweep.data.kinds.seeded import SeededSamples
from bitsweep.models.settings import Layer, Model
from bitsweep.quantize.bit_config import BitConfig
from bitsweep.quantize.settings import Activations, Precision, Weights
from bitsweep.quantize.state import QuantizerState
from bitsweep.results.model import Export
from bitsweep.results.target import ProbedTarget
from bitsweep.targets.cpu_features import resolve
from bitsweep.targets.hardware import physical_cores
from bitsweep.tuning.layer_times import time_layers

_LAYER = Layer(input=(256, 14, 14), outputs=256, kernel=(3, 3), padding=(1, 1), activation="relu")
_WIDTHS = [
    BitConfig(8, 8),
    BitConfig(4, 8),
    BitConfig(4, 4),
    BitConfig(2, 2),
    BitConfig(1, 2),
    BitConfig(1, 1),
]


def main(scratch: Path) -> None:
    path, info = scratch / "model.onnx", scratch / "model.json"
    export_checked(Model(source="layer", layer=_LAYER), {}, path, info)
    inputs = Inputs(model=Export.read(info).model, samples=SeededSamples(items=(0, 1)))
    precision = Precision(weights=Weights(bits=8), activations=Activations(bits=8))
    probed = ProbedTarget(llvm=resolve("host"), threads=physical_cores())
    state = QuantizerState(onnx.load(path), inputs, precision, probed.threads)
    times = time_layers(state, list(map(state.configs, _WIDTHS)), inputs, probed)
    seconds = [sum(each.values()) for each in times]
    common.print_row("width", "microseconds", "speed against int8")
    common.print_row(*["---"] * 3)
    for width, each in zip(_WIDTHS, seconds, strict=True):
        common.print_row(f"w{width.weights}a{width.activations}", 1e6 * each, seconds[0] / each)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
