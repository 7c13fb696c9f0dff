"""Passes and kernel generators that a pass list adds: TVM's, and a user's own."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.graph import (
    OPAQUE_PATTERN,
    Graph,
    argument_bytes,
    dtype_of,
    op_name,
    parameter_types,
    rewriting_pass,
    shape_of,
)
from bitsweep.compiler.passes.legalize.fold_constants import fold_constants
from bitsweep.compiler.passes.legalize.record_fallbacks import multiply_adds_of, with_arithmetic
from bitsweep.compiler.settings import Extra
from bitsweep.results.compilation import Implementation, Work
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line, log
from bitsweep.support.user_code import loading


@dataclass(frozen=True)
class OfferedOperator:
    """What a user's kernel generator is offered. Tensors are a shape and a type."""

    name: str
    inputs: list[tuple[tuple[int, ...], str]]
    output: tuple[tuple[int, ...], str]
    attrs: Any
    target: tvm.target.Target


def added_pass(extra: Extra, context: Context) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        try:
            return tvm.transform.Sequential([_made(extra, context)])(module)
        except BitsweepError:
            raise
        except Exception as error:
            log.info("%s failed", extra.name, exc_info=True)
            raise BitsweepError(
                f"The pass {extra.name}, after {extra.after}, failed: {type(error).__name__}: "
                f"{last_line(error)}"
            ) from error

    return tvm.transform.module_pass(transform, opt_level=0, name=extra.name)


def _made(extra: Extra, context: Context) -> tvm.transform.Pass:
    if extra.name == "relax.FoldConstant" and not extra.args:
        return fold_constants(context)
    package, _, name = extra.name.partition(".")
    with loading(extra.name):
        maker = pkgutil.resolve_name(
            extra.name if extra.is_users else f"tvm.{package}.transform.{name}"
        )
        if extra.level == "kernel":
            return _use_generator(extra.name, partial(maker, **extra.args), context)
        is_made = isinstance(maker, tvm.transform.Pass) and not extra.args
        made = maker if is_made else maker(**extra.args)
    if not isinstance(made, tvm.transform.Pass):
        raise BitsweepError(f"{extra.name} must return a TVM pass, not {type(made).__name__}.")
    return made


def _use_generator(
    name: str, generator: Callable[[OfferedOperator], Any], context: Context
) -> tvm.transform.Pass:
    def offer(graph: Graph, _var: Var, call: Call) -> Expr | None:
        tensors = [argument for argument in call.args if isinstance(argument.ty, relax.TensorType)]
        if op_name(call) in ("", "call_tir") or any(
            shape_of(tensor) is None for tensor in (*tensors, call)
        ):
            return None
        *inputs, output = types = [
            (shape_of(tensor) or (), dtype_of(tensor)) for tensor in (*tensors, call)
        ]
        function = generator(
            OfferedOperator(op_name(call), inputs, output, call.attrs, context.target)
        )
        if function is None:
            return None
        if not isinstance(function, tirx.PrimFunc) or parameter_types(function) != types:
            raise BitsweepError(
                f"{name} must give {op_name(call)} a PrimFunc that takes {types}, or None."
            )
        marks = {"tirx.is_scheduled": True, "op_pattern": OPAQUE_PATTERN}
        marked = function.without_attr("global_symbol").with_attr(marks)
        added = graph.builder.add_func(marked, f"user_{op_name(call).rpartition('.')[2]}_")
        count, how = multiply_adds_of(call, graph), f"the user's {name}"
        *batch, rows, columns = (1, 1, *output[0])
        product = (
            (prod(batch), rows, columns, inputs[0][0][-1]) if op_name(call) == "matmul" else None
        )
        described = Implementation(f"{op_name(call)} {output[0]}", how, "it took the operator")
        work = Work(
            how, 2 * count, 2 * count, activation_bytes=argument_bytes(function), kind="user"
        )
        facts: dict[str, Any] = {"operators": (described.operator,), "reason": described.reason}
        context.work[added.name_hint] = replace(work, product=product, algorithm=how, **facts)
        context.implementations.append(
            with_arithmetic(replace(described, function=added.name_hint), call, graph)
        )
        return relax.call_tir(added, tensors, call.ty)

    return rewriting_pass(name, offer)
