"""Rounds each allocation of an open size up to a power of two.

The virtual machine keeps a freed buffer until one of just that size is wanted again, so it would
hold one for every length that it has seen.
"""

import tvm
from tvm import relax, tirx
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.ir.graph import Graph, op_name


def round_allocations() -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        for name, function in module.functions_items():
            blocks = function.body.blocks if isinstance(function, relax.Function) else ()
            if any(_is_open(binding.value) for block in blocks for binding in block.bindings):
                module = Graph(module, name).rewritten(_rounded)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="RoundAllocations")


def _is_open(value: Expr) -> bool:
    return (
        op_name(value) == "memory.alloc_storage"
        and isinstance(value.args[0], relax.ShapeExpr)
        and not isinstance(value.args[0].values[0], tirx.IntImm)
    )


def _rounded(_graph: Graph, _var: Var, call: Call) -> Expr | None:
    if not _is_open(call):
        return None
    shape, *others = call.args
    one = tirx.const(1, "int64")
    bits = 64 - tirx.Cast("int64", tirx.clz(tirx.max(shape.values[0] - 1, one)))
    return Call(call.op, [relax.ShapeExpr([one << bits]), *others], call.attrs)
