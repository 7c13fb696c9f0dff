"""The export step: a model source to model.onnx and model.json, checked against the source."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from bitsweep.graph import onnx_file
from bitsweep.graph.external import save_model
from bitsweep.graph.fp16 import computes_in_halves
from bitsweep.graph.normal_form import normalize
from bitsweep.graph.rewrites.qoperators import to_qdq
from bitsweep.models import export_check
from bitsweep.models.index_spans import index_spans
from bitsweep.models.onnx_metadata import metadata_facts
from bitsweep.models.outputs import class_facts, label_outputs
from bitsweep.models.ranges import GivenShapes, OpenShapes, largest
from bitsweep.models.settings import Model
from bitsweep.results.decoder import GRAPH_KEY, LENGTH_AXIS, DecoderGraph
from bitsweep.results.model import (
    BATCH_AXIS,
    Export,
    ModelInfo,
    SizeRange,
    TensorInfo,
    require_size,
)
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import FLOAT_TOLERANCE, HALF_TOLERANCE
from bitsweep.support.steplog import last_line, log


class Samples(Protocol):
    """What export needs of the inputs that check a model."""

    dataset: str
    seeds: tuple[int, ...]

    def __len__(self) -> int: ...

    def at_usual_sizes(self) -> "Samples": ...

    def batch_of(self, indices: Iterable[int]) -> export_check.Batch: ...

    def batches(self) -> Iterator[tuple[export_check.Batch, int]]: ...


Draw = Callable[[ModelInfo, str | None], Samples]
"""From what is known of a model, and its tokenizer, to the inputs that check it."""


@dataclass
class _Exported:
    """`forward` runs the source, and `facts` are what only the source knows for ModelInfo.

    For a file that came quantized, `forward` runs its QDQ form, and `original` is the file itself.
    """

    normal: onnx.ModelProto
    forward: export_check.Forward
    tolerance: float = FLOAT_TOLERANCE
    facts: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    fixed_batch: int | None = None
    original: onnx.ModelProto | None = None
    sizes: OpenShapes = field(default_factory=lambda: OpenShapes({}, {}))


def export_model(
    model: Model, shapes: GivenShapes, draw: Draw, onnx_path: Path, info_path: Path
) -> None:
    """The model is traced and checked on the inputs that `draw` gives."""
    onnx_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".weights", onnx_path.parent) as scratch:
        if model.is_file:
            exported = _from_file(model, shapes)
        else:
            exported = _from_torch(model, shapes, draw, Path(scratch).resolve())
        result = _described(exported, draw)
        save_model(exported.normal, onnx_path)
    settings = {**model.model_dump(exclude={"preprocessing", "data", "task"}), "shapes": shapes}
    result.model_copy(update={"settings": settings}).write(info_path)


def _described(exported: _Exported, draw: Draw) -> Export:
    normal, sizes = exported.normal, exported.sizes
    fixed_batch = exported.fixed_batch or onnx_file.declared_batch(normal)
    batch, spans = fixed_batch or 1, index_spans(normal)
    info = ModelInfo(
        inputs=tuple(
            _input_info(value, batch, spans.get(value.name), sizes) for value in normal.graph.input
        ),
        outputs=(),
        fixed_batch=fixed_batch,
        is_quantized=onnx_file.is_quantized(normal),
        ranges=sizes.ranges,
        **exported.facts,
    )
    _require_ranges(info)
    info.require_batch(batch := info.batch_near(1))
    run, inputs = export_check.exact_runner(normal), draw(info, exported.tokenizer)
    arrays = _first_outputs(run, inputs.at_usual_sizes(), batch)
    verdict, notes = _checked(exported, run, inputs)
    log.info("relative error against the source model: %.2e", verdict.error)
    export_check.require_right(verdict, inputs.dataset)
    notes += [
        f"output {name!r} stays near zero on {inputs.dataset}, so its export is hardly checked: "
        "give data that it responds to"
        for name in verdict.silent
    ]
    outputs = tuple(
        TensorInfo(
            name=value.name,
            dtype=array.dtype.name,
            shape=_sample(array.shape, batch),
            holds_labels=holds_labels,
            open_axes=open_axes,
        )
        for value, array, holds_labels, open_axes in zip(
            normal.graph.output,
            arrays,
            label_outputs(normal, arrays),
            _open_axes(run, info, inputs, arrays),
            strict=True,
        )
    )
    facts = {"outputs": outputs, "notes": (*info.notes, *notes), **class_facts(normal, outputs)}
    if (
        fixed_batch is None
        and batch == 1
        and not _runs_in_batches(run, inputs.at_usual_sizes(), arrays)
    ):
        facts["fixed_batch"] = 1
    _require_ranges(info := info.model_copy(update=facts))
    return Export(
        settings={},
        model=info,
        error=verdict.error if np.isfinite(verdict.error) else None,
        checked_on=inputs.dataset,
        tokenizer=exported.tokenizer,
    )


def _require_ranges(info: ModelInfo) -> None:
    if info.fixed_batch and BATCH_AXIS in info.ranges:
        raise BitsweepError(
            f"The graph fixes its batch size at {info.fixed_batch}, so shapes cannot give it a "
            "range. Export it with an open batch."
        )
    if image := next((each for each in info.inputs if each.open_axes and each.image_layouts), None):
        raise BitsweepError(
            f"Input {image.name!r} is an image, whose kernels need one size. Only its batch can "
            "have a range."
        )


def _open_axes(
    run: export_check.Forward, info: ModelInfo, inputs: Samples, usual: export_check.Batch
) -> list[dict[int, str]]:
    """Of each output, as a run at another size of each range shows them."""
    found: list[dict[int, str]] = [{} for _ in usual]
    samples = _batch_of(inputs.at_usual_sizes(), info.batch_near(1))
    for name, own in info.ranges.items():
        if name == BATCH_AXIS:
            continue
        size, resized = own.low if own.low < own.usual else own.high, []
        for tensor, array in zip(info.inputs, samples, strict=True):
            for axis in (axis for axis, each in tensor.open_axes.items() if each == name):
                array = array.take(range(size), axis, mode="wrap")
            resized.append(array)
        try:
            outputs = run(resized)
        except BitsweepError as error:
            raise BitsweepError(
                f"{str(error).rstrip('.')}. That was at size {size}: narrow the range in shapes."
            ) from error
        for axes, first, second in zip(found, usual, outputs, strict=True):
            axes |= {i: name for i, n in enumerate(first.shape) if (n,) != second.shape[i : i + 1]}
    return found


def _first_outputs(run: export_check.Forward, inputs: Samples, batch: int) -> export_check.Batch:
    samples = _batch_of(inputs, batch)
    try:
        outputs = run(samples)
    except BitsweepError as error:
        fix = "Give valid inputs in an .npz, as dataset.path" if inputs.seeds else "Check the data"
        raise BitsweepError(
            f"{str(error).rstrip('.')}. It ran on {inputs.dataset}. {fix}."
        ) from error
    if not all(isinstance(each, np.ndarray) and each.dtype.kind != "O" for each in outputs):
        raise BitsweepError(
            "An output is a sequence, a map or text. Export the model with tensors of numbers only."
        )
    return outputs


def _batch_of(inputs: Samples, size: int) -> export_check.Batch:
    return inputs.batch_of(index % len(inputs) for index in range(size))


def _checked(
    exported: _Exported, run: export_check.Forward, inputs: Samples
) -> tuple[export_check.ExportVerdict, list[str]]:
    """The verdict, and a note if the user's own file could not be the reference."""

    def against(source: export_check.Forward) -> export_check.ExportVerdict:
        batches = (arrays for arrays, _ in inputs.batches())
        return export_check.check_export(exported.normal, run, source, batches, exported.tolerance)

    if exported.original is None:
        return against(exported.forward), []
    try:
        verdict = against(export_check.original_runner(exported.original))
        if not (verdict.fault and export_check.may_saturate(exported.original)):
            return verdict, []
        reason = "ONNX Runtime's integer sums saturate on this CPU"
    except BitsweepError as error:
        log.info("%s", error)
        reason = "ONNX Runtime cannot run it"
    note = f"is checked against bitsweep's QDQ form of the file, not the file itself, as {reason}"
    return against(exported.forward), [note]


def _from_file(model: Model, shapes: GivenShapes) -> _Exported:
    source, original = onnx_file.read_whole(Path(model.source)), None
    declared = {
        value.name: onnx_file.declared_shape(value) for value in onnx_file.real_inputs(source)
    }
    shapes = {**_sized(*next(iter(declared.items())), model.preprocessing), **shapes}
    require_size({**declared, **largest(shapes)})
    inputs = onnx_file.real_inputs(source)
    sizes = OpenShapes.of(_shared(inputs, shapes), not any(map(onnx_file.is_batch_inside, inputs)))
    if onnx_file.is_quantized(source):
        original, source = source, to_qdq(source)
    normal = normalize(source, sizes.named)
    tolerance = HALF_TOLERANCE if computes_in_halves(source) else FLOAT_TOLERANCE
    batch = onnx_file.declared_batch(source)
    return _Exported(
        normal,
        export_check.exact_runner(source),
        tolerance,
        facts=metadata_facts(original or source),
        fixed_batch=batch,
        original=original,
        sizes=sizes,
    )


def _shared(inputs: list[onnx.ValueInfoProto], shapes: GivenShapes) -> GivenShapes:
    """A range also holds for the other inputs that the file gives the same size."""
    dims = {value.name: value.type.tensor_type.shape.dim for value in inputs}
    ranges = {
        dim.dim_param: size
        for name, shape in shapes.items()
        for dim, size in zip(dims.get(name, ()), shape, strict=False)
        if dim.dim_param and isinstance(size, str)
    }
    others: dict[str, Any] = {
        name: [ranges.get(dim.dim_param, dim.dim_value or int(not i)) for i, dim in enumerate(own)]
        for name, own in dims.items()
        if ranges.keys() & {dim.dim_param for dim in own}
    }
    return {name: shape for name, shape in others.items() if 0 not in shape} | dict(shapes)


def _from_torch(model: Model, shapes: GivenShapes, draw: Draw, scratch: Path) -> _Exported:
    # Creating a model with random weights already runs it.
    stated = {name: each.shape for name, each in (model.inputs or {}).items()}
    require_size(
        {**stated, **largest(shapes)} | ({"input": (1, *model.layer.input)} if model.layer else {})
    )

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
    sizes = OpenShapes.of(shapes)
    inputs = {
        name: each.model_copy(update={"shape": sizes.usual(sizes.named.get(name, each.shape))})
        for name, each in source.inputs.items()
    }
    require_size({name: each.shape for name, each in inputs.items()})
    facts = {key: value for key, value in vars(source).items() if key in ModelInfo.model_fields}
    del facts["inputs"]
    batch = next(iter(inputs.values())).shape[0]
    tensors = tuple(
        TensorInfo(name=name, dtype=each.dtype, shape=_sample(each.shape, batch))
        for name, each in inputs.items()
    )
    data = draw(ModelInfo(inputs=tensors, outputs=(), fixed_batch=None, **facts), source.tokenizer)
    examples = None if data.seeds else partial(_batch_of, data)
    is_causal = source.text == "causal"
    normal = _decoder(source, inputs[name].shape[1], sizes, scratch) if is_causal else ""
    if isinstance(normal, str):
        marks, ranged = DecoderGraph(why_not=normal), {name: sizes.axes(name) for name in inputs}
        graph = export_module(source.module, inputs, examples, ranged, scratch)
        normal = normalize(graph, {name: sizes.named[name] for name in inputs if ranged[name]})
        if is_causal:
            normal.metadata_props.add(key=GRAPH_KEY, value=marks.model_dump_json())
    forward = partial(run_module, source.module)
    return _Exported(normal, forward, facts=facts, tokenizer=source.tokenizer, sizes=sizes)


def _decoder(source: Any, length: int, sizes: OpenShapes, scratch: Path) -> onnx.ModelProto | str:
    """The graph for any number of tokens, which `sizes` then says; or why there is none."""
    from bitsweep.models.decoder import NoCacheError, export_decoder

    given = sizes.ranges.get(LENGTH_AXIS)
    try:
        normal, decoder = export_decoder(
            source.module.network, length, given.high if given else None, scratch
        )
    except NoCacheError as reason:
        log.info("the model gets no prefill or decode, because %s", reason)
        return str(reason)
    sizes.ranges[LENGTH_AXIS] = given or SizeRange(low=1, high=decoder.positions, usual=length)
    sizes.named["input_ids"] = [1, LENGTH_AXIS]
    return normal


def _sized(name: str, declared: list[int | None], how: Preprocessing) -> onnx_file.Shapes:
    """The shape that preprocessing.size asks of an image input."""
    if not how.size:
        return {}
    batch, first, _, last = declared if len(declared) == 4 else [None] * 4
    is_last = how.layout == "nhwc" or (not how.layout and last in (1, 3) and first not in (1, 3))
    sizes = (*how.size, last or 3) if is_last else (first or 3, *how.size)
    return {name: (batch or 1, *sizes)}


def _sample(shape: tuple[int, ...], batch: int) -> tuple[int, ...]:
    return (1, *shape[1:]) if shape[:1] == (batch,) else shape


def _input_info(
    value: onnx.ValueInfoProto, batch: int, span: int | None, sizes: OpenShapes
) -> TensorInfo:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    axes = sizes.axes(value.name)
    shape = sizes.usual([axes.get(i, n) for i, n in enumerate(onnx_file.declared_shape(value))])
    return TensorInfo(
        name=value.name, dtype=dtype.name, shape=_sample(shape, batch), span=span, open_axes=axes
    )


def _runs_in_batches(run: export_check.Forward, inputs: Samples, one: export_check.Batch) -> bool:
    """A graph can declare an open batch and still fix it inside, in a Reshape for one."""
    try:
        outputs = run(inputs.batch_of([0, 0]))
    except BitsweepError as error:
        log.info("the graph does not run at batch 2: %s", last_line(error))
        return False
    return outputs[0].shape[1:] == one[0].shape[1:] and outputs[0].size == 2 * one[0].size
