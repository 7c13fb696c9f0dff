"""Notes, for the log, each operator that is left to TVM's lowering and why."""

from dataclasses import replace
from math import prod

import tvm
from tvm import relax
from tvm.ir import Call

from bitsweep.compiler.context import Context, Fallback
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.constants import is_constant
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name
from bitsweep.compiler.passes.select.select_kernels import pattern_for
from bitsweep.formats import label_of
from bitsweep.program.entries import entries_of
from bitsweep.results.compilation import Implementation

_TIR_CALLS = "call_tir", "call_tir_inplace"


def record_fallbacks(context: Context) -> tvm.transform.Pass:
    schedule = "generic schedule" if "schedule_generic" in context.passes else "no schedule"
    schedule = "its GPU schedule" if context.backend.required_schedule() else schedule

    def record_entry(module: tvm.IRModule, graph: Graph) -> None:
        for var, call in graph.calls():
            name = op_name(call)
            if Attention.match(call):
                continue
            if name in _TIR_CALLS:
                if module[call.args[0]].attrs.get("tirx.is_scheduled"):
                    continue
                name = call.args[0].name_hint
            elif name == "reshape" or is_constant(graph, var):
                context.fallbacks[var] = [Fallback(name, "")]
                continue
            found = pattern_for(graph, call, context.backend)
            reason = found if isinstance(found, str) else "select_kernels is not in the pass list"
            described = Implementation(
                f"{name} {graph.ranges.shape(call)}", f"TVM's lowering, {schedule}", reason
            )
            # The shares of the arithmetic are of what is timed.
            if graph.is_main:
                described = with_arithmetic(described, call, graph)
            context.implementations.append(described)
            context.fallbacks[var] = [
                Fallback(name.rpartition(".")[2], reason, multiply_adds_of(call, graph) > 0)
            ]

    def record(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        for entry in entries_of(module):
            record_entry(module, Graph(module, entry))
        return module

    return tvm.transform.module_pass(record, opt_level=0, name="RecordFallbacks")


def trace_fallbacks(context: Context) -> tvm.transform.Pass:
    """Hands the operators on to the functions that TVM has made of them, or fused them into."""

    def trace(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        known = context.fallbacks
        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                calls = [
                    pair for pair in Graph(module, name).calls() if op_name(pair[1]) in _TIR_CALLS
                ]
                for var, call in calls:
                    if var in known:
                        known.setdefault(call.args[0].name_hint, known[var])
                if function.attrs.get("Primitive"):
                    callees = (call.args[0].name_hint for _, call in calls)
                    known[name.name_hint] = [
                        fallback for callee in callees for fallback in known.get(callee, ())
                    ]
        return module

    return tvm.transform.module_pass(trace, opt_level=0, name="TraceFallbacks")


def with_arithmetic(described: Implementation, call: Call, graph: Graph) -> Implementation:
    if not (count := multiply_adds_of(call, graph)):
        return described
    dtype = dtype_of(call)
    return replace(
        described, multiply_adds=count, is_integer="int" in dtype, arithmetic=label_of(dtype)
    )


def multiply_adds_of(call: Call, graph: Graph) -> int:
    name = op_name(call)
    if name != "matmul" and not name.startswith("nn.conv"):
        return 0
    source, weights, result = (graph.ranges.shape(value) or (0,) for value in (*call.args, call))
    if name == "matmul":
        return prod(result) * source[-1]
    return prod(source if name.endswith("transpose") else result) * prod(weights[1:])
