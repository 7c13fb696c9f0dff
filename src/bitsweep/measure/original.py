"""The step that gives a baseline the user's own ONNX file, which our rewriting could slow down."""

from pathlib import Path

import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.external import load_model, save_model
from bitsweep.graph.onnx_file import read_structure, read_whole, real_inputs
from bitsweep.measure.artifact import Artifact
from bitsweep.results.model import Original
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import terminal

_FIRST_IR_WITH_UNLISTED_WEIGHTS = 4


def export_original(
    source_path: Path,
    normal_path: Path,
    inputs_path: Path,
    runtime: str,
    onnx_path: Path,
    result_path: Path,
) -> None:
    """If the runtime cannot run the user's file, it gets the normal form, and a note says so."""
    inputs, notes = Inputs.read(inputs_path), []
    batch = inputs.model.fixed_batch or 1
    samples, _ = next(inputs.batches(batch))
    save_model(_with_inputs_of(read_structure(normal_path), read_whole(source_path)), onnx_path)
    try:
        Artifact(runtime, onnx_path, batch).open(threads=1).run(samples)
    except (BitsweepError, RuntimeError) as error:
        terminal.warning("%s", error)
        notes.append(f"{runtime} cannot run {source_path.name}, so it ran bitsweep's rewriting")
        save_model(load_model(normal_path), onnx_path)
    Original(settings={"source": str(source_path), "runtime": runtime}, notes=notes).write(
        result_path
    )


def _with_inputs_of(normal: onnx.ModelProto, model: onnx.ModelProto) -> onnx.ModelProto:
    """No node changes. Fixed sizes, and weights that are no inputs, make a runtime faster."""
    inputs = {value.name: value for value in real_inputs(model)}
    for value in normal.graph.input:
        inputs[value.name].type.tensor_type.shape.CopyFrom(value.type.tensor_type.shape)
    if model.ir_version >= _FIRST_IR_WITH_UNLISTED_WEIGHTS:
        del model.graph.input[:]
        model.graph.input.extend(inputs.values())
    return model
