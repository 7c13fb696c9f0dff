"""Spells out a cast to bfloat16 and back, which TVM's lowering would drop as needless."""

import tvm
from tvm import te
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.backends.vectors import nearest_bfloat
from bitsweep.compiler.ir.constants import half_rounding, is_constant
from bitsweep.compiler.ir.graph import Graph, rewriting_pass


def keep_bfloat_rounding() -> tvm.transform.Pass:
    return rewriting_pass("KeepBfloatRounding", _spell_out)


def _rounded(source: te.Tensor) -> te.Tensor:
    return te.compute(source.shape, lambda *at: nearest_bfloat(source[at].asobject()), "rounded")


def _spell_out(graph: Graph, var: Var, _call: Call) -> Expr | None:
    source, half = half_rounding(graph, var)
    if half != "bfloat16" or is_constant(graph, source):
        return None
    return graph.builder.call_te(_rounded, source, primfunc_name_hint="round_to_bfloat16")
