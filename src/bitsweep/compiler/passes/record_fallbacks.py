"""Notes, for the log, each operator that is left to TVM's lowering and why."""

from __future__ import annotations

from math import prod

import tvm
from tvm.ir import Call

from bitsweep.compiler.constants import is_constant
from bitsweep.compiler.context import Context, Implementation
from bitsweep.compiler.graph import Graph, dtype_of, op_name, shape_of
from bitsweep.compiler.passes.select_kernels import refusal


def record_fallbacks(context: Context) -> tvm.transform.Pass:
    schedule = "generic schedule" if "schedule_generic" in context.passes else "no schedule"
    schedule = "its GPU schedule" if context.is_gpu else schedule

    def record(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        graph = Graph(module)
        for var, call in graph.calls():
            name = op_name(call)
            if name == "call_tir":
                if module[call.args[0]].attrs.get("tirx.is_scheduled"):
                    continue
                name = call.args[0].name_hint
            elif name == "reshape" or is_constant(graph, var):
                continue
            multiply_adds = multiply_adds_of(call)
            context.implementations.append(
                Implementation(
                    f"{name} {shape_of(call)}",
                    f"TVM's lowering, {schedule}",
                    refusal(graph, call, bool(context.cuda))
                    or "select_kernels is not in the pass list",
                    multiply_adds,
                    multiply_adds > 0 and "int" in dtype_of(call),
                    dtype_of(call).replace("float", "fp") if multiply_adds else "",
                )
            )
        return module

    return tvm.transform.module_pass(record, opt_level=0, name="RecordFallbacks")


def multiply_adds_of(call: Call) -> int:
    name = op_name(call)
    if name != "matmul" and not name.startswith("nn.conv"):
        return 0
    source, weights, result = (shape_of(value) or (0,) for value in (*call.args, call))
    if name == "matmul":
        return prod(result) * source[-1]
    return prod(source if name.endswith("transpose") else result) * prod(weights[1:])
