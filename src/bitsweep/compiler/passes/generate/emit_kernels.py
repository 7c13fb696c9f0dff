"""Generates the TIR of every kernel, pack and unpack, and packs the weights."""

from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import relax, tirx
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.backends.interface import Constants, KernelData
from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.calls import KernelCall, Pack, Unpack
from bitsweep.compiler.ir.constants import RESHAPES, evaluate
from bitsweep.compiler.ir.graph import (
    Graph,
    argument_bytes,
    dtype_of,
    op_name,
    rewriting_pass,
    shape_of,
    sizes_of,
)
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.ir.recurrence import Recurrence
from bitsweep.results.compilation import Implementation, Work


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
            function = context.backend.pack(shape, dtype, pack.layout, pack.quantization)
            work = _copying(context, function, name, shape, "a kernel reads a plain tensor")
            work = replace(work, converts=bool(pack.quantization))
            return call_tir(name, function, [pack.source], work, pack.layout)
        if unpack := Unpack.match(value):
            shape = tuple(sizes_of(value))
            function = context.backend.unpack(shape, dtype_of(value), unpack.layout)
            work = _copying(context, function, "unpack", shape, "a result is needed in plain form")
            return call_tir("unpack", function, [unpack.source], work)
        if found := Recurrence.match(value):
            loop, (terms, states, weights, bias) = found
            function, arranged = context.backend.recurrence(loop, evaluate(graph, weights))
            described, work = _looping(context, loop, function, arranged.nbytes)
            arguments = [terms, states, relax.const(arranged), bias]
            result = call_tir(work.operators[0], function, arguments, work)
            context.implementations.append(replace(described, function=result.args[0].name_hint))
            return result
        if not (call := KernelCall.match(value)) or not (choice := call.choice):
            return None
        signature, constants = context.backend.prepare(call.kernel, choice, data_of(graph, call))
        function = context.backend.function(signature, choice)
        if "fixed" in constants:
            call = replace(call, reasons=(*call.reasons, "requantizes in fixed point"))
        described, work = describe(context, call, choice, call.key, call.kernel.label)
        work = replace(work, weight_bytes=sum(array.nbytes for array in constants.values()))
        arguments = [*call.inputs, *as_constants(constants)]
        result = call_tir(call.kernel.label, function, arguments, work, call.kernel.dst)
        context.implementations.append(
            replace(described, function=(name := result.args[0].name_hint))
        )
        context.keys.setdefault(name, []).append(call.key)
        return result

    return rewriting_pass("EmitKernels", emit)


def data_of(graph: Graph, call: KernelCall) -> KernelData:
    weights, scales = (
        None if each is None else evaluate(graph, each) for each in (call.weights, call.scales)
    )
    return KernelData(call.steps, weights, scales, call.source_zero)


def as_constants(constants: Constants) -> list[Expr]:
    return [relax.const(array, array.dtype.name) for array in constants.values()]


def _already_in_place(value: Call) -> Expr | None:
    """The source of a pack or unpack that would move no element."""
    change = Pack.match(value) or Unpack.match(value)
    is_same = change and change.layout.is_plain and dtype_of(change.source) == dtype_of(value)
    return change.source if change and is_same else None


def _copying(
    context: Context, function: tirx.PrimFunc, name: str, shape: object, reason: str
) -> Work:
    how = "layout change"
    context.implementations.append(Implementation(f"{name} {shape}", how, reason))
    moved = argument_bytes(function)
    return Work(how, activation_bytes=moved, kind="layout", operators=(name,), algorithm=how)


def _looping(
    context: Context, loop: Recurrence, function: tirx.PrimFunc, weight_bytes: int
) -> tuple[Implementation, Work]:
    name, count = f"{loop.kind.lower()}_{loop.hidden}_{loop.steps}x{loop.rows}", loop.multiply_adds
    how = f"a loop over {loop.steps} steps; float32 multiply-add for {context.backend.machine.name}"
    reason = "a recurrent layer in float32"
    return Implementation(name, how, reason, count, arithmetic="fp32"), Work(
        how,
        2 * count,
        2 * count,
        activation_bytes=argument_bytes(function) - weight_bytes,
        weight_bytes=weight_bytes,
        operators=(name,),
        algorithm="recurrence",
        reason=reason,
    )


def describe(
    context: Context, call: KernelCall, choice: Choice, key: str, name: str
) -> tuple[Implementation, Work]:
    kernel, backend = call.kernel, context.backend
    operators = (name, *(step.kind for step in call.steps))
    math = backend.multiplier(kernel, choice)
    arithmetic = math.name if math else "integer" if kernel.is_integer else "float32"
    was_measured = "use_tuned_kernels" in context.passes and key in context.tuned
    described = Implementation(
        f"{' + '.join(operators)} ({kernel.src.dtype} to {kernel.dst.dtype})",
        f"{choice}; {arithmetic} for {backend.machine.name}{_narrow_weights(kernel)}",
        "; ".join(["chosen by " + ("measurement" if was_measured else "rule"), *call.reasons]),
        kernel.multiply_adds,
        kernel.is_integer,
        math.kind if math else "",
    )
    return described, Work(
        described.implementation,
        2 * kernel.multiply_adds,
        2 * backend.algorithms[choice.algorithm].multiply_adds(kernel, choice),
        math.peak if math else "fp32",
        kernel.activation_bytes,
        product=kernel.op.matrix_product(kernel),
        tensors=kernel.tensors(),
        operators=operators,
        algorithm=choice.title,
        reason=described.reason,
    )


def _narrow_weights(kernel: Kernel) -> str:
    if not isinstance(kernel.op, Conv) or not (storage := kernel.op.storage):
        return ""
    kind = f"{storage.bits}-bit integers" if storage.format == "integer" else storage.format
    return f"; weights stored as {kind}" + f" in groups of {storage.group}" * bool(storage.group)
