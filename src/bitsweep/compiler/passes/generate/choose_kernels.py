"""Gives each kernel an algorithm and a tiling."""

from dataclasses import replace

import tvm
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph, rewriting_pass


def choose_by_rule(context: Context, with_winograd: bool) -> tvm.transform.Pass:
    def choose(_graph: Graph, _var: Var, value: Call) -> Expr | None:
        if not (call := KernelCall.match(value)):
            return None
        choice = context.backend.choices(call.kernel, ["use_winograd"] * with_winograd)[0]
        return replace(call, choice=choice).build(value.ty)

    return rewriting_pass("UseWinograd" if with_winograd else "ChooseDirectKernels", choose)


def use_tuned_kernels(context: Context) -> tvm.transform.Pass:
    def choose(_graph: Graph, _var: Var, value: Call) -> Expr | None:
        if not (call := KernelCall.match(value)) or call.key not in context.tuned:
            return None
        return replace(call, choice=context.tuned[call.key]).build(value.ty)

    return rewriting_pass("UseTunedKernels", choose)
