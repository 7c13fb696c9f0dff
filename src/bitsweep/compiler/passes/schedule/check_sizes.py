"""Stops a function before its first kernel if an open size is outside its range."""

import tvm
from tvm import relax, tirx
from tvm.ir import Call, Var
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.ranges import Ranges
from bitsweep.results.compilation import Work
from bitsweep.results.model import SizeRange


def check_sizes(context: Context) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        if not context.backend.kernels_can_fail:
            # Its runtime checks the sizes, before it launches anything.
            return module
        builder = relax.BlockBuilder(module)
        for name, function in module.functions_items():
            if not isinstance(function, relax.Function):
                continue
            checks = []
            for var, bounds in Ranges.of(function).variables.items():
                added = builder.add_func(_check(_subject(function, var), bounds), "check_size_")
                context.work[added.name_hint] = Work("bounds check", kind="layout")
                call = builder.normalize(Call(added, [var]))
                checks.append(relax.VarBinding(relax.Var("checked", call.ty), call))
            if checks:
                blocks = [relax.BindingBlock(checks), *function.body.blocks]
                body = builder.normalize(relax.SeqExpr(blocks, function.body.body))
                facts = function.ret_ty, function.is_pure, function.attrs
                builder.update_func(name, relax.Function(function.params, body, *facts))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="CheckSizes")


def _subject(function: relax.Function, var: Var) -> str:
    return next(
        f"axis {axis} of {parameter.name}"
        for parameter in function.params
        for axis, size in enumerate(parameter.ty.shape.values)
        if size.same_as(var)
    )


def _check(subject: str, bounds: SizeRange) -> tirx.PrimFunc:
    with V.prim_func() as builder:
        size = T.arg("size", tirx.Var("size", "int64"))
        with V.body():
            V.require(
                tirx.all(size >= bounds.low, size <= bounds.high), bounds.requirement(subject)
            )
    return builder.get().without_attr("global_symbol")
