"""Generates the TIR of every kernel, pack and unpack, and packs the weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.calls import KernelCall, Pack, Unpack
from bitsweep.compiler.constants import RESHAPES, evaluate
from bitsweep.compiler.context import Context, Implementation, Work
from bitsweep.compiler.graph import (
    Graph,
    argument_bytes,
    dtype_of,
    op_name,
    rewriting_pass,
    shape_of,
    sizes_of,
)
from bitsweep.compiler.kernels.backends import Generated, Numbers
from bitsweep.compiler.kernels.cpu.generate import needed_multiply_adds
from bitsweep.compiler.kernels.layout import Layout, blocks_of
from bitsweep.compiler.kernels.spec import Choice, Conv, Kernel


def emit_kernels(context: Context) -> tvm.transform.Pass:
    def emit(graph: Graph, _var: Var, value: Call) -> Expr | None:
        def call_tir(
            name: str,
            function: tirx.PrimFunc,
            arguments: Sequence[Expr],
            work: Work,
            written: Layout | None = None,
        ) -> Expr:
            # add_func shares kernels that are structurally equal.
            kernel = graph.builder.add_func(function.without_attr("global_symbol"), f"{name}_")
            context.work[kernel.name_hint] = work
            if written and written not in context.layouts.setdefault(kernel.name_hint, []):
                context.layouts[kernel.name_hint].append(written)
            return relax.call_tir(kernel, list(arguments), value.ty)

        if (source := _already_in_place(value)) is not None:
            while op_name(graph.value(source)) in RESHAPES:
                source = graph.value(source).args[0]
            return relax.op.reshape(source, shape_of(value))
        if pack := Pack.match(value):
            shape, dtype = tuple(sizes_of(pack.source)), dtype_of(pack.source)
            name = "quantize_and_pack" if pack.quantization else "pack"
            _record_repack(context, name, shape, "a kernel reads a plain tensor")
            function = context.backend.pack(shape, dtype, pack.layout, pack.quantization)
            return call_tir(name, function, [pack.source], _copying(function), pack.layout)
        if unpack := Unpack.match(value):
            _record_repack(context, "unpack", shape_of(value), "a result is needed in plain form")
            function = context.backend.unpack(
                tuple(sizes_of(value)), dtype_of(value), unpack.layout
            )
            return call_tir("unpack", function, [unpack.source], _copying(function))
        if not (call := KernelCall.match(value)) or not call.choice:
            return None
        described, kernel = describe(context, call, call.choice, call.key), call.kernel
        function, constants = generate_call(graph, call, call.choice, context)
        work = _work(context, kernel, call.choice, described.implementation, constants)
        arguments = [*call.inputs, *(relax.const(array, array.dtype.name) for array in constants)]
        result = call_tir(kernel.label, function, arguments, work, kernel.dst)
        name = result.args[0].name_hint
        if constants[1:] and constants[1].dtype == np.int64 and kernel.conv.fixed_point:
            described = replace(described, reason=f"{described.reason}; requantizes in fixed point")
        context.implementations.append(replace(described, function=name))
        context.keys.setdefault(name, []).append(call.key)
        return result

    return rewriting_pass("EmitKernels", emit)


def numbers_of(graph: Graph, call: KernelCall) -> Numbers:
    weights, scales = (
        None if each is None else evaluate(graph, each) for each in (call.weights, call.scales)
    )
    return Numbers(call.steps, weights, scales, call.source_zero)


def generate_call(graph: Graph, call: KernelCall, choice: Choice, context: Context) -> Generated:
    with blocks_of(context.block):
        return context.backend.generate(call.kernel, choice, numbers_of(graph, call))


def _already_in_place(value: Call) -> Expr | None:
    """The source of a pack or unpack that would move no element."""
    change = Pack.match(value) or Unpack.match(value)
    is_same = change and change.layout.is_plain and dtype_of(change.source) == dtype_of(value)
    return change.source if change and is_same else None


def _copying(function: tirx.PrimFunc) -> Work:
    return Work("layout change", activation_bytes=argument_bytes(function))


def _work(
    context: Context, kernel: Kernel, choice: Choice, name: str, constants: list[np.ndarray]
) -> Work:
    math = context.backend.multiplier(kernel, choice)
    return Work(
        name,
        2 * kernel.multiply_adds,
        2 * needed_multiply_adds(kernel, choice),
        math.peak if math else "fp32",
        kernel.activation_bytes,
        sum(array.nbytes for array in constants),
        kernel.matrix_product,
        kernel.tensors(),
    )


def _record_repack(context: Context, name: str, shape: object, reason: str) -> None:
    context.implementations.append(Implementation(f"{name} {shape}", "layout change", reason))


def describe(context: Context, call: KernelCall, choice: Choice, key: str) -> Implementation:
    kernel = call.kernel
    fused = "".join(f" + {step.kind}" for step in call.steps)
    math = context.backend.multiplier(kernel, choice)
    arithmetic = math.name if math else "integer" if kernel.is_integer else "float32"
    was_measured = "use_tuned_kernels" in context.passes and key in context.tuned
    return Implementation(
        f"{kernel.label}{fused} ({kernel.src.dtype} to {kernel.dst.dtype})",
        f"{choice}; {arithmetic} for {context.isa.name}{_narrow_weights(kernel)}",
        "; ".join(["chosen by " + ("measurement" if was_measured else "rule"), *call.reasons]),
        kernel.multiply_adds,
        kernel.is_integer,
        math.kind if math else "",
    )


def _narrow_weights(kernel: Kernel) -> str:
    if not isinstance(kernel.op, Conv) or not (storage := kernel.op.storage):
        return ""
    kind = f"{storage.bits}-bit integers" if storage.format == "integer" else storage.format
    return f"; weights stored as {kind}" + f" in groups of {storage.group}" * bool(storage.group)
