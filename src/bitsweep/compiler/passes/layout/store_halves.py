"""Rounds a tensor to half precision where it is written, so that its readers need not.

A tensor that others read unrounded, as a residual connection does, is written both ways for tensor
cores. On a CPU it stays in float32.
"""

from dataclasses import replace
from math import prod

import tvm
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.backends.interface import Backend
from bitsweep.compiler.ir.calls import KernelCall, Pack, Unpack
from bitsweep.compiler.ir.graph import Graph, shape_of
from bitsweep.compiler.ir.kernel import Pool
from bitsweep.compiler.ir.layout import NARROW_CHANNELS, Layout
from bitsweep.compiler.ir.operands import Half

_Change = tuple[Half, bool]
"""The type, and whether the floats are kept too."""
_MOST_MIRRORED = 2**29


def store_halves(backend: Backend) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        graph = Graph(module)
        changes = _changes(graph) if backend.stores_halves else _bfloat_results(graph)
        renamed: dict[Expr, Expr] = {}

        def changed(var: Expr, layout: Layout) -> Layout:
            if var not in changes:
                return layout
            half, keeps_floats = changes[var]
            return replace(layout, mirror=half) if keeps_floats else replace(layout, dtype=half)

        def store(graph: Graph, var: Var, value: Call) -> Expr | None:
            if unpack := Unpack.match(value):
                source = renamed.get(unpack.source, unpack.source)
                return Unpack(source, changed(unpack.source, unpack.layout)).build(value.ty)
            if pack := Pack.match(value):
                built = replace(pack, layout=changed(var, pack.layout)).build()
            elif call := KernelCall.match(value):
                read = zip(call.inputs, (call.kernel.src, *call.kernel.operands), strict=True)
                call = call.with_input_layouts(
                    [(renamed.get(x, x), changed(x, y)) for x, y in read]
                )
                dst = changed(var, call.kernel.dst)
                # A mirror adds to the count: to each row's, if they are dynamic.
                shape = [dst.count]
                if call.kernel.is_open:
                    shape = [value.ty.shape.values[0], dst.image_count]
                result = tvm.relax.TensorType(shape, dst.dtype)
                built = replace(call, kernel=replace(call.kernel, dst=dst)).build(result)
            else:
                return None
            if var not in changes:
                return built
            # A variable keeps its type, so the readers are given a new one.
            renamed[var] = graph.emit(built)
            return None

        return tvm.relax.transform.DeadCodeElimination()(graph.rewritten(store))

    return tvm.transform.module_pass(transform, opt_level=0, name="StoreHalves")


def _read_as(graph: Graph, var: Var, reader: Var) -> Half | None:
    """The type that a kernel rounds it to, if it is only that kernel's source."""
    call = KernelCall.match(graph.value(reader))
    if not call or any(operand.same_as(var) for operand in call.inputs[1:]):
        return None
    return call.kernel.half_source


def _bfloat_results(graph: Graph) -> dict[Expr, _Change]:
    """Those of our kernels that all their readers round."""
    return {
        var: ("bfloat16", False)
        for var, value in graph.calls()
        if KernelCall.match(value)
        and {_read_as(graph, var, reader) for reader in graph.readers(var)} == {"bfloat16"}
    }


def _changes(graph: Graph) -> dict[Expr, _Change]:
    changes: dict[Expr, _Change] = {}

    def wanted(var: Var, reader: Var) -> Half | None:
        call = KernelCall.match(graph.value(reader))
        half, keeps_floats = changes.get(reader, (None, True))
        # The largest of some rounded values is the largest value, rounded.
        if call and isinstance(call.kernel.op, Pool) and call.kernel.op.only_picks:
            return None if call.steps or keeps_floats else half
        return _read_as(graph, var, reader)

    for var, value in reversed(graph.calls()):
        pack, call = Pack.match(value), KernelCall.match(value)
        if written := (pack.layout if pack else call.kernel.dst if call else None):
            halves = [wanted(var, reader) for reader in graph.readers(var)]
            if half := next(filter(None, halves), None):
                keeps_floats = set(halves) != {half}
                if not keeps_floats or _has_room_for_mirror(graph, var, written):
                    changes[var] = half, keeps_floats
    return changes


def _has_room_for_mirror(graph: Graph, var: Var, layout: Layout) -> bool:
    """Dynamic rows each have their mirror, and must stay aligned and within 32-bit offsets."""
    if shape_of(var) is not None:
        return True
    largest = prod(graph.ranges.shape(var, "high") or ())
    return layout.block > NARROW_CHANNELS and largest <= _MOST_MIRRORED
