"""Puts a pack before each input of a kernel and an unpack after its result."""

from dataclasses import replace

import tvm
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.ir.calls import KernelCall, Pack, Unpack, blocked_type
from bitsweep.compiler.ir.constants import conversion
from bitsweep.compiler.ir.graph import Graph, rewriting_pass
from bitsweep.compiler.ir.layout import Layout


def wrap_layouts() -> tvm.transform.Pass:
    return rewriting_pass("WrapLayouts", _wrap)


def _pack(graph: Graph, plain: Expr, layout: Layout) -> Expr:
    if write := conversion(graph, plain, "quantize"):
        return graph.emit(Pack(write.source, layout, (write.scale, write.zero)).build())
    return graph.emit(Pack(plain, layout).build())


def _wrap(graph: Graph, _var: Var, call: Call) -> Expr | None:
    if not (plain := KernelCall.match(call)):
        return None
    kernel = plain.kernel
    layouts = zip(plain.inputs, (kernel.src, *kernel.operands), strict=True)
    blocked = replace(plain, inputs=tuple(_pack(graph, *pair) for pair in layouts))
    result = graph.emit(blocked.build(blocked_type(kernel.dst, call)))
    return Unpack(result, kernel.dst).build(call.ty)
