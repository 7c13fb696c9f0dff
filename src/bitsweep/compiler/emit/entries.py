"""Imports a model as the functions that the passes start from."""

from collections.abc import Mapping

import onnx
import tvm
from tvm import relax, tirx
from tvm.ir import GlobalVar
from tvm_ffi import structural_map

from bitsweep.compiler.context import Context
from bitsweep.compiler.frontend.decoder import bodies_of
from bitsweep.compiler.frontend.importer import import_onnx
from bitsweep.graph.normal_form import with_batch, with_sizes
from bitsweep.graph.reading import copy_of
from bitsweep.results.decoder import Decoder, DecoderGraph
from bitsweep.results.model import BATCH_AXIS, SizeRange
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import log


def import_entries(
    model: onnx.ModelProto, ranges: Mapping[str, SizeRange], batch: int, context: Context | None
) -> tvm.IRModule:
    """The model may be edited."""
    ranges = dict(ranges)
    if BATCH_AXIS in ranges:
        ranges[BATCH_AXIS] = ranges[BATCH_AXIS].model_copy(update={"usual": batch})
    entries = _decoder_entries(model, ranges, batch, context) if context else {}
    module = entries.pop("main") if "main" in entries else _main(model, ranges, batch, context)
    for name, imported in entries.items():
        module = _with_entry(module, name, imported)
    return module


def _main(
    model: onnx.ModelProto, ranges: Mapping[str, SizeRange], batch: int, context: Context | None
) -> tvm.IRModule:
    if context and not context.backend.has_dynamic_shapes:
        if ranges and not Decoder.of(model):
            raise BitsweepError(
                "A CUDA graph has fixed sizes. Give one size in place of the range."
            )
        model, ranges = with_sizes(model, {name: size.usual for name, size in ranges.items()}), {}
    if BATCH_AXIS not in ranges:
        model = with_batch(model, batch)
    return import_onnx(model, not context or context.backend.has_serial_loops, ranges)


def _decoder_entries(
    model: onnx.ModelProto, ranges: Mapping[str, SizeRange], batch: int, context: Context
) -> dict[str, tvm.IRModule]:
    """Each is the `main` of its module. If there is none, the context says why."""
    backend, decoder, marks = context.backend, Decoder.of(model), DecoderGraph.of(model)
    context.why_no_generation = marks.why_not
    if not (decoder and marks.attentions):
        return {}
    if "select_kernels" not in context.passes:
        context.why_no_generation = "select_kernels is not in the pass list"
        return {}
    decoder, entries = decoder.model_copy(update={"sequences": batch}), {}
    for name, body in bodies_of(model, decoder, ranges, backend.prefill_rows).items():
        source = model if name == "main" else copy_of(model)
        entries[name] = import_onnx(source, backend.has_serial_loops, body.ranges, body)
        if reason := next(filter(None, map(backend.refusal, body.attentions)), None):
            log.info("the library has no prefill or decode, because %s", reason)
            context.why_no_generation = reason
            return {}
    context.decoder = decoder
    return entries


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
