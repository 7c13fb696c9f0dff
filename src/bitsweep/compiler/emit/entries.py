"""Imports a model as the functions that the passes start from."""

from collections.abc import Mapping

import onnx
import tvm
from tvm import relax, tirx
from tvm.ir import GlobalVar
from tvm_ffi import structural_map

from bitsweep.compiler.context import Context
from bitsweep.compiler.frontend.decoder import Body
from bitsweep.compiler.frontend.importer import import_onnx
from bitsweep.graph.normal_form import with_batch, with_sizes
from bitsweep.graph.reading import copy_of
from bitsweep.results.decoder import LENGTH_AXIS, Decoder, DecoderGraph
from bitsweep.results.model import BATCH_AXIS, SizeRange
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import log

_MOST_LOGITS = 2**29
"""In one call of `main`, so that a kernel's offsets fit in 32 bits."""


def import_entries(
    model: onnx.ModelProto, ranges: Mapping[str, SizeRange], batch: int, context: Context | None
) -> tvm.IRModule:
    """The model may be edited."""
    ranges, decoder = dict(ranges), Decoder.of(model)
    if BATCH_AXIS in ranges:
        ranges[BATCH_AXIS] = ranges[BATCH_AXIS].model_copy(update={"usual": batch})
    marks = DecoderGraph.of(model)
    is_static = bool(context and not context.backend.has_dynamic_shapes)
    if context:
        context.why_no_generation = marks.why_not
        if marks.attentions and "select_kernels" not in context.passes:
            context.why_no_generation = "select_kernels is not in the pass list"
        elif decoder and marks.attentions:
            context.decoder = decoder
            if not is_static:
                return _open_body(model, decoder, ranges, batch)
            return _fixed_bodies(model, decoder, ranges[LENGTH_AXIS].usual, batch, context)
    if is_static and ranges and not decoder:
        raise BitsweepError("A CUDA graph has fixed sizes. Give one size in place of the range.")
    if is_static:
        model, ranges = with_sizes(model, {name: each.usual for name, each in ranges.items()}), {}
    if BATCH_AXIS not in ranges:
        model = with_batch(model, batch)
    return import_onnx(model, not context or context.backend.has_serial_loops, ranges)


def _open_body(
    model: onnx.ModelProto, decoder: Decoder, ranges: dict[str, SizeRange], batch: int
) -> tvm.IRModule:
    if batch > 1:
        ranges.setdefault(BATCH_AXIS, SizeRange(low=batch, high=batch, usual=batch))
    length, texts = ranges[LENGTH_AXIS], ranges[BATCH_AXIS].high if BATCH_AXIS in ranges else 1
    most = max(min(length.high, _MOST_LOGITS // decoder.vocabulary // texts), length.usual)
    ranges["rows"] = length.model_copy(update={"high": most})
    ranges[LENGTH_AXIS] = SizeRange(low=1, high=decoder.positions, usual=length.usual)
    body = Body(model, decoder, BATCH_AXIS if BATCH_AXIS in ranges else 1, LENGTH_AXIS, "rows")
    return import_onnx(model, ranges=ranges, body=body)


def _fixed_bodies(
    model: onnx.ModelProto, decoder: Decoder, length: int, batch: int, context: Context
) -> tvm.IRModule:
    functions = {}
    for name, rows in (("prefill", context.backend.prefill_rows or 1), ("decode", 1)):
        body = Body(model, decoder, 1, rows, 1)
        functions[name] = import_onnx(copy_of(model), loops=False, body=body)
        if reason := next(filter(None, map(context.backend.refusal, body.attentions)), None):
            log.info("the library has no prefill or decode, because %s", reason)
            context.decoder, context.why_no_generation, functions = None, reason, {}
            break
    module = import_onnx(with_sizes(model, {BATCH_AXIS: batch, LENGTH_AXIS: length}), loops=False)
    for name, body_module in functions.items():
        module = _with_entry(module, name, body_module)
    return module


def _with_entry(module: tvm.IRModule, name: str, other: tvm.IRModule) -> tvm.IRModule:
    """Adds the `main` of `other`, and the kernels that it calls, whose names may be taken."""
    builder = relax.BlockBuilder(module)
    kernels = {
        var: builder.add_func(function, var.name_hint)
        for var, function in other.functions_items()
        if isinstance(function, tirx.PrimFunc)
    }
    entry = structural_map(other["main"], (GlobalVar, kernels.__getitem__))
    module = builder.get()
    module[name] = entry.with_attr("global_symbol", name)
    return module
