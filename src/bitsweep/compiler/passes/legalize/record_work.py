"""Counts the work of each function that TVM lowered, and describes all that an entry calls."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import tvm
from tvm import s_tir, tirx
from tvm.ir import Call, GenericConst, GlobalVar
from tvm_ffi import structural_hash

from bitsweep.compiler.context import Context, Fallback
from bitsweep.compiler.ir import graph
from bitsweep.program.entries import entries_of
from bitsweep.results.compilation import Work


def record_work(context: Context) -> tvm.transform.Pass:
    def record(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        for name, function in graph.generic_functions(module):
            context.work[name.name_hint] = _generic_work(
                function, context.fallbacks.get(name.name_hint, [])
            )
        calls_of: dict[GlobalVar, list[Call]] = {}
        for entry in entries_of(module):
            for _, call in graph.Graph(module, entry).calls():
                if graph.op_name(call) in ("call_tir", "call_tir_inplace"):
                    calls = calls_of.setdefault(call.args[0], [])
                    if entry == "main":
                        calls.append(call)
        for name, calls in calls_of.items():
            work = context.work.get(name.name_hint, Work("a user's pass", kind="user"))
            types = graph.parameter_types(module[name])
            tensors = work.tensors or ", ".join(
                f"{dtype}{list(shape)}" for shape, dtype in types or ()
            )
            context.work[name.name_hint] = replace(
                work, tensors=tensors, arguments=types, calls=len(calls), repeats=_repeats(calls)
            )
        return module

    return tvm.transform.module_pass(record, opt_level=0, name="RecordWork")


def _repeats(calls: list[Call]) -> int:
    def weights(call: Call) -> int:
        constants = [value for value in call.args[1].fields if isinstance(value, GenericConst)]
        return int(structural_hash(constants))

    return len(calls) - len(set(map(weights, calls))) if calls[1:] else 0


def _generic_work(function: tirx.PrimFunc, fallbacks: Sequence[Fallback]) -> Work:
    method, operators = "TVM's lowering", tuple(fallback.operator for fallback in fallbacks)
    reason = "; ".join(dict.fromkeys(fallback.reason for fallback in fallbacks if fallback.reason))
    multiplies = any(fallback.multiplies for fallback in fallbacks)
    converts = not multiplies and not {"quantize", "dequantize"}.isdisjoint(operators)
    work = Work(
        method,
        kind="generic",
        operators=operators,
        algorithm=method,
        reason=reason,
        converts=converts,
    )
    if (tensors := graph.parameter_types(function)) is None:
        return work
    count, is_float = _operations(function), any("float" in dtype for _, dtype in tensors)
    work = replace(
        work, operations=count, needed_operations=count, peak="fp32" if is_float else "int8"
    )
    product = _product(function) if "matmul" in operators else None
    return replace(work, activation_bytes=graph.argument_bytes(function), product=product)


def _operations(function: tirx.PrimFunc) -> int:
    try:
        return int(s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": function})))
    except RuntimeError:
        # Loops whose length depends on the data, such as a sort's, have no count.
        return 0


def _product(function: tirx.PrimFunc) -> tuple[int, int, int, int] | None:
    try:
        schedule = s_tir.Schedule(function, error_render_level="none")
        axes = schedule.get(schedule.get_sblock("matmul")).iter_vars
    except (RuntimeError, ValueError):
        return None
    *batch, rows, columns, depth = [1, 1, *(int(axis.dom.extent) for axis in axes)]
    return prod(batch), rows, columns, depth
