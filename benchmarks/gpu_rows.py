"""The libraries of the GPU kit, compiled from models whose large tensors come from seeds."""

import importlib
import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import tokenizers
import transformers
import yaml
from onnx import numpy_helper

from bitsweep.compiler.backends.cuda.ops import arrange
from bitsweep.compiler.emit.build import compile_model
from bitsweep.compiler.settings import PassList, PassPlan
from bitsweep.data.inputs import Inputs
from bitsweep.data.kinds.array import ArraySamples
from bitsweep.data.settings import Split
from bitsweep.models.export import export_model
from bitsweep.models.settings import Model
from bitsweep.quantize.settings import Precision
from bitsweep.quantize.state import QuantizerState
from bitsweep.results.model import Export
from bitsweep.results.target import ProbedTarget
from bitsweep.sweep.config.config_files import bundle_root
from bitsweep.sweep.config.pass_lists import resolve_pass_list
from bitsweep.tasks.preprocess import draw_inputs

KIT, ARRANGE = Path(__file__).with_name("gpu_kit"), Path(arrange.__file__)
sys.modules["arrange"] = arrange
seeded = importlib.import_module("gpu_kit.seeded")

DECODERS = {
    "decoder": {"n_layer": 12, "n_embd": 1024, "n_head": 16, "vocab_size": 2048},
    "tiny-decoder": {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 300},
}
"""In 4 bits, the first is still larger than an H100's cache."""
TOKENS, CALIBRATION_INPUTS, LARGE = 128, 8, 4096
SCALE_PERIOD = 61
"""The scales of groups repeat, so that they compress."""


class Spec(NamedTuple):
    model: str
    precision: str
    passes: str
    batch: int

    @staticmethod
    def parse(text: str) -> "Spec":
        model, precision, passes, batch = text.split(":")
        return Spec(model, precision, passes, int(batch))

    @property
    def name(self) -> str:
        return f"{self.model}-{self.precision}-{self.passes}-b{self.batch}"


@dataclass(frozen=True)
class Built:
    """`tensors` has the arguments of `seeded.scaled` for each large tensor of `source`."""

    library: Path
    source: Path
    info: Path
    plan: PassPlan
    tensors: dict[str, Any]


def bundled(kind: str) -> dict[str, Any]:
    files = (bundle_root() / "config" / kind).iterdir()
    return {each.stem: yaml.safe_load(each.read_text()) or {} for each in files}


def exported(name: str, folder: Path) -> None:
    model, shapes = Model(source=f"torchvision:{name}", pretrained=False), {}
    if name in DECODERS:
        config = transformers.GPT2Config(
            **DECODERS[name], n_positions=2 * TOKENS, bos_token_id=0, eos_token_id=0
        )
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / "hub")
        letters = tokenizers.ByteLevelBPETokenizer()
        letters.train_from_iterator([""], show_progress=False)
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=letters._tokenizer)
        fast.save_pretrained(folder / "hub")
        model, shapes = Model(source=f"hf:{folder / 'hub'}"), {"input_ids": [1, TOKENS]}
    check = partial(draw_inputs, Split(name="check", count=1), {})
    export_model(model, shapes, check, folder / "exported.onnx", folder / "model.json")


def large(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = model.graph.initializer
    return [each for each in tensors if len(each.dims) > 1 and np.prod(each.dims) >= LARGE]


def set_values(tensor: onnx.TensorProto, values: np.ndarray) -> None:
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def float_model(folder: Path) -> tuple[onnx.ModelProto, dict[str, Any]]:
    model, tensors = onnx.load(folder / "exported.onnx"), {}
    for tensor in large(model):
        if np.isfinite(spread := numpy_helper.to_array(tensor).std()) and spread < 100:
            inputs = np.prod(tensor.dims[1:]) if tensor.dims[2:] else min(tensor.dims)
            tensors[tensor.name] = {"seed": tensor.name, "gains": [[float(inputs**-0.5)]]}
            set_values(tensor, seeded.scaled(tensor, **tensors[tensor.name]))
    return model, tensors


def fitted_gains(values: np.ndarray, seed: str) -> list[list[float]]:
    """The quantizer has scaled the seeded values by rows and by columns, and rounded them."""
    wanted, base = (
        np.square(each.astype("f4")).reshape(*values.shape[:2], -1).sum(axis=2)
        for each in (values, seeded.normal(seed, values.shape))
    )
    columns = np.ones(values.shape[1], "f4")
    for _ in range(4):
        rows = wanted.sum(axis=1) / (base @ columns)
        columns = wanted.sum(axis=0) / (rows @ base)
    return [[float(f"{gain:.3g}") for gain in np.sqrt(each)] for each in (rows, columns)]


def quantized(folder: Path, name: str) -> tuple[onnx.ModelProto, dict[str, Any]]:
    model, floats = float_model(folder)
    if not (precision := Precision(**bundled("precision")[name])).weights:
        return model, floats
    # The codes are replaced below, so the slow ways to round them would be wasted.
    nearest = precision.weights.model_copy(update={"rounding": "nearest"})
    info = Export.read(folder / "model.json").model
    shape = [CALIBRATION_INPUTS, *info.inputs[0].shape[1:]]
    given = seeded.inputs(shape, DECODERS.get(folder.name, {}).get("vocab_size"))
    np.savez(arrays := folder / "inputs.npz", **{info.inputs[0].name: given})
    rows = ArraySamples(items=tuple(range(len(given))), path=str(arrays))
    inputs = Inputs(model=info, samples=rows)
    state = QuantizerState(model, inputs, precision.model_copy(update={"weights": nearest}), 2)
    model, tensors = state.quantized(state.configs()), {}
    for tensor in large(model):
        values = numpy_helper.to_array(tensor)
        seed = max(filter(tensor.name.startswith, floats), key=len, default=None)
        if "_scale" in tensor.name:
            set_values(tensor, np.resize(values.flat[:SCALE_PERIOD], values.shape))
        elif seed and "_zero" not in tensor.name:
            tensors[tensor.name] = {"seed": seed, "gains": fitted_gains(values, seed)}
            set_values(tensor, seeded.scaled(tensor, **tensors[tensor.name]))
    return model, tensors


def compiled(spec: Spec, probed: ProbedTarget, work: Path) -> Built:
    folder = work.resolve() / spec.model
    folder.mkdir(parents=True, exist_ok=True)
    if not (info := folder / "model.json").exists():
        exported(spec.model, folder)
    source, seeds = (folder / f"{spec.precision}.{suffix}" for suffix in ("onnx", "json"))
    if not seeds.exists():
        model, tensors = quantized(folder, spec.precision)
        onnx.save(model, source)
        seeds.write_text(json.dumps(tensors))
    lists = {name: PassList(**each) for name, each in bundled("pass_list").items()}
    plan, library = resolve_pass_list(spec.passes, lists), folder / spec.name / "model.so"
    probed.write(target := folder / "target.json")
    files = library, library.with_name("compile.json")
    compile_model(source, info, target, None, plan, spec.batch, *files)
    return Built(library, source, info, plan, json.loads(seeds.read_text()))
