"""The export step: a model source to model.onnx and model.json, checked against the source."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from bitsweep.graph import onnx_file
from bitsweep.graph.external import save_model
from bitsweep.graph.fp16 import computes_in_halves
from bitsweep.graph.normal_form import normalize
from bitsweep.graph.rewrites.qoperators import to_qdq
from bitsweep.models.dynamic_shapes import DynamicShapes, GivenShapes, image_shape, largest
from bitsweep.models.export_check import Batch, Forward, exact_runner
from bitsweep.models.export_facts import described
from bitsweep.models.exported import Draw, Exported
from bitsweep.models.first_axis import is_batch, trial_input
from bitsweep.models.onnx_metadata import metadata_facts
from bitsweep.models.settings import Model
from bitsweep.results.model import require_size
from bitsweep.support.numerics import FLOAT_TOLERANCE, HALF_TOLERANCE

_MAY_BE_BATCH = re.compile("n|b|bs", re.IGNORECASE)


def export_model(
    model: Model, shapes: GivenShapes, draw: Draw, onnx_path: Path, info_path: Path
) -> None:
    """The model is traced and checked on the inputs that `draw` gives."""
    onnx_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".weights", onnx_path.parent) as scratch:
        if model.is_file:
            exported = _from_file(model, shapes)
        else:
            # torch takes seconds to import, which a file can spare.
            from bitsweep.models.export_module import from_module

            exported = from_module(model, shapes, draw, Path(scratch).resolve())
        result = described(exported, draw)
        save_model(exported.normal, onnx_path)
    settings = {**model.model_dump(exclude={"preprocessing", "data", "task"}), "shapes": shapes}
    result.model_copy(update={"settings": settings}).write(info_path)


def _from_file(model: Model, shapes: GivenShapes) -> Exported:
    source, original = onnx_file.read_whole(Path(model.source)), None
    inputs = onnx_file.real_inputs(source)
    declared = {value.name: onnx_file.declared_shape(value) for value in inputs}
    shapes = {**image_shape(*next(iter(declared.items())), model.preprocessing), **shapes}
    require_size({**declared, **largest(shapes)})
    shapes = _shared(inputs, shapes)
    if onnx_file.is_quantized(source):
        original, source = source, to_qdq(source)
    session = cache(lambda: exact_runner(source))

    def forward(arrays: Batch) -> Batch:
        return session()(arrays)

    has_batch = _has_batch(inputs, shapes, forward, is_quantized=original is not None)
    sizes = DynamicShapes.of(shapes, has_batch)
    return Exported(
        normalize(source, sizes.named, has_batch),
        forward,
        HALF_TOLERANCE if computes_in_halves(source) else FLOAT_TOLERANCE,
        facts=metadata_facts(original or source),
        fixed_batch=onnx_file.declared_batch(source) if has_batch else 1,
        original=original,
        sizes=sizes,
    )


def _shared(inputs: list[onnx.ValueInfoProto], shapes: GivenShapes) -> GivenShapes:
    """A size or range also holds for the other inputs that the file gives the same dimension."""
    given = defaultdict(set)
    for value in inputs:
        for dim, size in zip(_dims(value), shapes.get(value.name, ()), strict=False):
            given[dim.dim_param].add(size)
    known = {name: sizes.pop() for name, sizes in given.items() if name and len(sizes) == 1}
    others: dict[str, Any] = {}
    for value in inputs:
        pairs = zip(_dims(value), onnx_file.declared_shape(value), strict=True)
        shape = [known.get(dim.dim_param, size) for dim, size in pairs]
        if any(dim.dim_param in known for dim in _dims(value)) and None not in shape[1:]:
            others[value.name] = [1 if size is None else size for size in shape]
    return others | dict(shapes)


def _has_batch(
    inputs: list[onnx.ValueInfoProto], shapes: GivenShapes, forward: Forward, is_quantized: bool
) -> bool:
    """Whether their first axes count samples. They do, unless shapes gives a dynamic one a size."""
    if any(map(onnx_file.is_batch_inside, inputs)):
        return False
    trials, asked = [], {}
    for value in inputs:
        declared = onnx_file.declared_shape(value)
        shape = shapes.get(value.name, [1 if size is None else size for size in declared])
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type or 1)
        trials.append(trial_input(value.name, dtype.name, shape))
        if declared[:1] == [None] and shape and shape[0] != 1:
            asked[value.name] = _dims(value)[0], shape[0]
    if not asked or any(onnx_file.names_batch(dim) for dim, _ in asked.values()):
        return True
    may_be_batch = all(
        isinstance(size, str) or _MAY_BE_BATCH.fullmatch(dim.dim_param)
        for dim, size in asked.values()
    )
    return is_batch(trials, asked.keys(), forward if may_be_batch else None, is_quantized)


def _dims(value: onnx.ValueInfoProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)
