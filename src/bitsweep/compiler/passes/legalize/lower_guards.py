"""Describes the guards that the importer placed, and gives a GPU its own form of them."""

import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.backends.guards import gpu_guard
from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, rewriting_pass
from bitsweep.compiler.ir.guards import FAULT_WORDS, message_of
from bitsweep.compiler.ir.ranges import form_of
from bitsweep.results.compilation import Work


def lower_guards(context: Context) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        if not context.backend.kernels_can_fail and _guards_in(module):
            module = _for_gpu(module)
        for name in _guards_in(module):
            context.work[name] = Work("bounds check", kind="layout")
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="LowerGuards")


def _guards_in(module: tvm.IRModule) -> list[str]:
    return [var.name_hint for var, function in module.functions_items() if message_of(function)]


def _for_gpu(module: tvm.IRModule) -> tvm.IRModule:
    numbers: dict[str, int] = {}

    def lower(graph: Graph, _var: Var, call: Call) -> Expr | None:
        message = message_of(module[call.args[0]]) if op_name(call) == "call_tir" else None
        if not message or (form := form_of(call)) is None:
            return None
        values, bounds = call.args[1].fields
        number = numbers.setdefault(message, len(numbers) + 1)
        function = gpu_guard(form, dtype_of(values), message, number)
        guard = graph.builder.add_func(function.without_attr("global_symbol"), "guard_")
        results = [call.ty, relax.TensorType([FAULT_WORDS], "int64")]
        return graph.emit(relax.call_tir(guard, [values, bounds], results))[0]

    return rewriting_pass("LowerGuards", lower)(module)
