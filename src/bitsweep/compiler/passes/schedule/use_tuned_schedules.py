"""Gives functions that TVM lowered the schedules that MetaSchedule found for them."""

import hashlib
import json
from dataclasses import replace

import tvm
from tvm import s_tir, tirx

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.graph import generic_functions
from bitsweep.results.compilation import Implementation


def use_tuned_schedules(context: Context) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        result = module.clone()
        for name, function in generic_functions(module) if context.schedules else ():
            if trace := context.schedules.get(function_key(function)):
                result[name] = replayed(function, trace)
                how = "TVM's lowering, scheduled by MetaSchedule"
                work = context.work[name.name_hint]
                context.work[name.name_hint] = replace(work, implementation=how)
                context.implementations.append(
                    Implementation(name.name_hint, how, "chosen by measurement")
                )
        return result

    return tvm.transform.module_pass(transform, opt_level=0, name="UseTunedSchedules")


def function_key(function: tirx.PrimFunc) -> str:
    """A trace names blocks, so functions share one only if their text is the same."""
    return f"generic_{hashlib.sha256(function.script().encode()).hexdigest()[:12]}"


def applied(function: tirx.PrimFunc, trace: str) -> s_tir.Schedule:
    schedule = s_tir.Schedule(function)
    s_tir.schedule.Trace.apply_json_to_schedule(json.loads(trace), schedule)
    return schedule


def replayed(function: tirx.PrimFunc, trace: str) -> tirx.PrimFunc:
    scheduled = applied(function, trace).mod["main"].without_attr("global_symbol")
    return scheduled.with_attr("tirx.is_scheduled", True)
