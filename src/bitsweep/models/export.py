"""The export step: a model source to model.onnx and model.json, checked against the source."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bitsweep.datasets.random_inputs import random_batch
from bitsweep.errors import BitsweepError
from bitsweep.files import atomically, write_result
from bitsweep.models.dither import dithered
from bitsweep.models.halves import computes_in_halves
from bitsweep.models.info import ModelInfo, TensorInfo
from bitsweep.models.normal_form import normalize
from bitsweep.models.onnx_file import (
    Shapes,
    declared_batch,
    declared_shape,
    is_quantized,
    read_whole,
    real_inputs,
    require_one_file,
    winner_among,
)
from bitsweep.models.qoperators import to_qdq
from bitsweep.numerics import FLOAT_TOLERANCE, HALF_TOLERANCE, QUANTIZED_ERROR_RATIO, relative_error
from bitsweep.runtimes.onnx_runtime import OnnxRuntime
from bitsweep.settings import Model, Preprocessing
from bitsweep.steplog import last_line, log

_Forward = Callable[[list[np.ndarray]], list[np.ndarray]]
_FACTS = (
    "preprocessing",
    "has_random_weights",
    "text",
    "class_names",
    "revision",
    "is_classifier",
    "notes",
)


@dataclass
class _Exported:
    """`forward` runs the source, and `facts` are what only the source knows for ModelInfo."""

    normal: onnx.ModelProto
    forward: _Forward
    tolerance: float = FLOAT_TOLERANCE
    facts: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    fixed_batch: int | None = None


def export_model(model: Model, shapes: Shapes, onnx_path: Path, info_path: Path) -> None:
    exported = (_from_file if model.is_file else _from_torch)(model, shapes)
    normal = exported.normal
    runner = OnnxRuntime(normal.SerializeToString(), threads=1, optimize=False)
    fixed_batch = exported.fixed_batch or declared_batch(normal)
    batch = fixed_batch or 1
    inputs = tuple(_input_info(value, batch) for value in normal.graph.input)
    samples = random_batch(inputs, range(batch))
    outputs = runner.run(samples)
    if not all(isinstance(output, np.ndarray) for output in outputs):
        raise BitsweepError("An output is a sequence or a map. Export the model with tensors only.")
    error, limit = relative_error(outputs, exported.forward(samples)), exported.tolerance
    log.info("relative error against the source model: %.2e", error)
    if is_quantized(normal):
        nudged = OnnxRuntime(dithered(normal).SerializeToString(), threads=1, optimize=False)
        limit = max(limit, QUANTIZED_ERROR_RATIO * relative_error(nudged.run(samples), outputs))
    if not error <= limit:
        raise BitsweepError(f"The exported graph differs from the source by {error:.1e}.")
    if fixed_batch is None and not _runs_in_batches(runner.run, inputs, outputs):
        fixed_batch = 1
    info = ModelInfo(
        inputs=inputs,
        outputs=tuple(
            TensorInfo(name=value.name, dtype=array.dtype.name, shape=_sample(array.shape, batch))
            for value, array in zip(normal.graph.output, outputs, strict=True)
        ),
        fixed_batch=fixed_batch,
        is_quantized=is_quantized(normal),
        winner_among=winner_among(normal) if outputs[0].size == batch else None,
        **exported.facts,
    )
    with atomically(onnx_path) as partial_path:
        onnx.save(normal, partial_path)
    settings = {**model.model_dump(exclude={"preprocessing", "data"}), "shapes": shapes}
    result = {"model": info.model_dump(), "error": error, "tokenizer": exported.tokenizer}
    write_result(info_path, settings, result)


def _from_file(model: Model, shapes: Shapes) -> _Exported:
    source = read_whole(Path(model.source))
    if is_quantized(source):
        to_qdq(source)
    first = real_inputs(source)[0]
    shapes = {**_sized(first.name, declared_shape(first), model.preprocessing), **shapes}
    normal = normalize(source, shapes)
    forward = OnnxRuntime(source.SerializeToString(), threads=1, optimize=False).run
    tolerance = HALF_TOLERANCE if computes_in_halves(source) else FLOAT_TOLERANCE
    return _Exported(normal, forward, tolerance, fixed_batch=declared_batch(source))


def _from_torch(model: Model, shapes: Shapes) -> _Exported:
    from bitsweep.models.gpt2 import gpt2_graph
    from bitsweep.models.sources.create import create
    from bitsweep.models.torch_export import export_module, run_module

    source = create(model)
    if unknown := sorted(shapes.keys() - source.inputs.keys()):
        raise BitsweepError(
            f"shapes: the model has no input {unknown[0]!r}, only {', '.join(source.inputs)}."
        )
    name, first = next(iter(source.inputs.items()))
    shapes = {**_sized(name, list(first.shape), model.preprocessing), **shapes}
    if source.text and shapes:
        shapes = dict.fromkeys(source.inputs, next(iter(shapes.values())))
    inputs = {
        name: each.model_copy(update={"shape": tuple(shapes.get(name, each.shape))})
        for name, each in source.inputs.items()
    }
    graph = gpt2_graph(source.module, inputs) or export_module(source.module, inputs)
    require_one_file(graph)
    facts = {key: getattr(source, key) for key in _FACTS}
    forward = partial(run_module, source.module)
    return _Exported(normalize(graph, {}), forward, facts=facts, tokenizer=source.tokenizer)


def _sized(name: str, declared: list[int | None], how: Preprocessing) -> Shapes:
    """The shape that preprocessing.size asks of an image input."""
    if not how.size:
        return {}
    batch, first, _, last = declared if len(declared) == 4 else [None] * 4
    is_last = how.layout == "nhwc" or (not how.layout and last in (1, 3) and first not in (1, 3))
    sizes = (*how.size, last or 3) if is_last else (first or 3, *how.size)
    return {name: (batch or 1, *sizes)}


def _sample(shape: tuple[int, ...], batch: int) -> tuple[int, ...]:
    return (1, *shape[1:]) if shape[:1] == (batch,) else shape


def _input_info(value: onnx.ValueInfoProto, batch: int) -> TensorInfo:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    shape = tuple(size or 1 for size in declared_shape(value))
    return TensorInfo(name=value.name, dtype=dtype.name, shape=_sample(shape, batch))


def _runs_in_batches(run: _Forward, inputs: tuple[TensorInfo, ...], one: list[np.ndarray]) -> bool:
    """A graph can declare an open batch and still fix it inside, in a Reshape for one."""
    try:
        outputs = run(random_batch(inputs, range(2)))
    except BitsweepError as error:
        log.info("the graph does not run at batch 2: %s", last_line(error))
        return False
    return outputs[0].shape[1:] == one[0].shape[1:] and outputs[0].size == 2 * one[0].size
