"""Puts a marker with the real sizes before each matrix product.

The marker only builds a tuple, with a function that every TVM has. Whoever watches the virtual
machine sees its arguments; if nobody does, it is dropped.
"""

import tvm
from tvm import relax
from tvm.ir import Call, GlobalVar, StringImm, Var

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.markers import MARKER, MARKER_FUNCTION


def record_workloads(context: Context) -> tvm.transform.Pass:
    def mark(graph: Graph, _var: Var, call: Call) -> None:
        work = context.work.get(call.op.name_hint) if isinstance(call.op, GlobalVar) else None
        if work and work.product:
            batch, rows, columns, depth = work.product
            is_open = work.kind == "kernel" and (result := call.args[-1]).ty.ndim == 2
            sizes = relax.ShapeExpr(
                [batch, result.ty.shape[0] if is_open else rows, columns, depth]
            )
            arguments = [StringImm(MARKER), StringImm(call.op.name_hint), sizes]
            graph.emit(
                Call(relax.ExternFunc(MARKER_FUNCTION), arguments, ty_args=[relax.AnyType()])
            )

    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                module = Graph(module, name).rewritten(mark)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="RecordWorkloads")
