"""Adds `prefill` and `decode` to a language model, from its segments as the passes planned them.

Both take tokens [1, n], the position of the first [1], and the cache. They write to the cache, and
give the last token's logits and the cache. `prefill` leaves n open; `decode` fixes it at 1.
For a backend with `prefill_rows`, n is that number, and its runtime cuts a prompt to fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.ir import Call, Expr

from bitsweep.compiler.backends.interface import OPEN
from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.calls import KernelCall, Pack, Unpack, blocked_type
from bitsweep.compiler.ir.constants import is_constant
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, shape_of, sizes_of
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.passes.generate.emit_kernels import as_constants, data_of, describe
from bitsweep.results.compilation import Work
from bitsweep.results.decoder import Decoder
from bitsweep.support.steplog import log

_MOST_OPEN_ROWS = 8
"""Each row of a tile takes a register for its address."""
_LAYOUT_CHANGE = Work("layout change", kind="layout")


def add_generation(
    context: Context, plan: Callable[[tvm.IRModule], tvm.IRModule], main: Graph
) -> tvm.transform.Pass:
    """`plan` runs the graph passes, as they ran to give `main`."""

    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        if not context.segments:
            return module
        graph, decoder = Graph(planned := plan(context.segments.module)), context.segments.decoder
        if reason := _why_not(context, graph, decoder):
            log.info("the library has no prefill or decode, because %s", reason)
            context.why_no_generation = reason
            return module
        builder, choices = relax.BlockBuilder(module), _choices_in(main)
        writer = _Writer(builder, context, graph, planned["main"], decoder, choices)
        writer.write("prefill", context.backend.prefill_rows or tirx.Var("n", "int64"))
        writer.write("decode", 1)
        return writer.builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="AddGeneration")


def _why_not(context: Context, graph: Graph, decoder: Decoder) -> str | None:
    convs = [
        call.kernel.op for call in KernelCall.all_in(graph) if isinstance(call.kernel.op, Conv)
    ]
    if not convs:
        return "select_kernels is not in the pass list"
    if decoder.head_size % context.backend.block:
        return f"a head's size is no multiple of {context.backend.block}"
    if context.backend.prefill_rows:
        return None
    is_rounded = any(
        op_name(call) == "astype"
        and "float16" in dtype_of(call)
        and not is_constant(graph, var)
        and "float32" in dtype_of(call.args[0])
        for var, call in graph.calls()
    )
    if is_rounded or any(conv.rounding or conv.source_bits for conv in convs):
        return "half-precision and bit-serial kernels need a fixed number of rows"
    return None


def _shape_key(call: KernelCall) -> tuple[int, int]:
    return call.kernel.src.channels, call.kernel.dst.channels


def _choices_in(main: Graph) -> dict[tuple[int, int], Choice]:
    calls = KernelCall.all_in(main)
    return {_shape_key(c): c.choice for c in calls if c.choice and c.kernel.weight_count}


def open_key(call: KernelCall) -> str:
    return f"{call.key}_open"


@dataclass
class _Writer:
    builder: relax.BlockBuilder
    context: Context
    graph: Graph
    segments: relax.Function
    decoder: Decoder
    main_choices: dict[tuple[int, int], Choice]
    _values: dict[Expr, Expr] = field(default_factory=dict)
    _constants: dict[Expr, Any] = field(default_factory=dict)

    def write(self, name: str, rows: Expr | int) -> None:
        builder, decoder = self.builder, self.decoder
        tokens = relax.Var("tokens", relax.TensorType([1, rows], "int64"))
        first = relax.Var("first", relax.TensorType([1], "int64"))
        cache = relax.Var("cache", relax.TensorType(decoder.cache_shape, "float32"))
        fixed = rows if isinstance(rows, int) else None
        check, attention = self.context.backend.attention(decoder, fixed)
        *inputs, last_row = self.segments.params
        *projected, final, logits = self.graph.value(self.segments.body.body).fields
        with builder.function(name, [tokens, first, cache]):
            with builder.dataflow():
                check = self._add("check_tokens", check, Work("bounds check"))
                checked = builder.emit(relax.call_tir(check, [tokens, first], [tokens.ty] * 2))
                self._values = {each: builder.emit(checked[i]) for i, each in enumerate(inputs[:2])}
                for layer, (source, mixed) in enumerate(zip(projected, inputs[2:], strict=True)):
                    cache, self._values[mixed] = self._attend(
                        attention, layer, self._value(source), self._values[inputs[1]], cache
                    )
                self._values[last_row] = builder.emit_te(_last_row, self._value(final))
                result = builder.emit_output(relax.Tuple([self._value(logits), cache]))
            builder.emit_func_output(result)

    def _add(self, name: str, function: tirx.PrimFunc, work: Work) -> Any:
        added = self.builder.add_func(function.without_attr("global_symbol"), f"{name}_")
        self.context.work[added.name_hint] = work
        return added

    def _attend(
        self, attention: tirx.PrimFunc, layer: int, projected: Expr, positions: Expr, cache: Expr
    ) -> tuple[Expr, Expr]:
        function = self._add("attention", attention, Work("attention with a key-value cache"))
        mixed = relax.TensorType([*positions.ty.shape.values, self.decoder.width], "float32")
        arguments = [projected, positions, relax.const(np.array([layer], np.int32)), cache]
        both = self.builder.emit(
            relax.call_tir_inplace(function, arguments, [3, -1], [cache.ty, mixed])
        )
        return self.builder.emit(both[0]), self.builder.emit(both[1])

    def _value(self, expr: Expr) -> Expr:
        """The same computation on however many rows its inputs now have."""
        value = self.graph.value(expr)
        if value not in self._values:
            if isinstance(value, relax.Tuple):
                return relax.Tuple(list(map(self._value, value.fields)))
            if not isinstance(value, Call):
                return value
            self._values[value] = self.builder.emit(self._again(value))
        return self._values[value]

    def _again(self, value: Call) -> Expr:
        if call := KernelCall.match(value):
            return self._kernel(value, call)
        if pack := Pack.match(value):
            plain = self._value(pack.source)
            if self.context.backend.prefill_rows:
                return self._packed(plain, pack)
            if pack.quantization:
                scale, zero = pack.quantization
                parameters = relax.const(scale, "float32"), relax.const(zero, pack.layout.dtype)
                plain = self.builder.emit(
                    relax.op.quantize(plain, *parameters, out_dtype=pack.layout.dtype)
                )
            return relax.op.reshape(plain, plain.ty.shape.values[1:])
        if unpack := Unpack.match(value):
            blocked = self._value(unpack.source)
            if self.context.backend.prefill_rows:
                return self._unpacked(blocked, unpack)
            padded = self.builder.emit(relax.op.reshape(blocked, [1, *blocked.ty.shape.values]))
            if unpack.layout.is_plain:
                return padded
            return relax.op.strided_slice(padded, [2], [0], [unpack.layout.channels])
        return Call(value.op, list(map(self._value, value.args)), value.attrs)

    def _packed(self, plain: Expr, pack: Pack) -> Expr:
        shape = tuple(sizes_of(plain))
        layout = replace(pack.layout, batch=shape[1])
        if layout.is_plain and layout.dtype == dtype_of(plain):
            return relax.op.reshape(plain, [layout.count])
        function = self.context.backend.pack(shape, dtype_of(plain), layout, pack.quantization)
        added = self._add("pack_rows", function, _LAYOUT_CHANGE)
        return relax.call_tir(added, [plain], blocked_type(layout))

    def _unpacked(self, blocked: Expr, unpack: Unpack) -> Expr:
        layout = replace(unpack.layout, batch=_rows_in(blocked, unpack.layout))
        shape = 1, layout.batch, layout.channels
        if layout.is_plain:
            return relax.op.reshape(blocked, shape)
        function = self.context.backend.unpack(shape, layout.dtype, layout)
        added = self._add("unpack_rows", function, _LAYOUT_CHANGE)
        return relax.call_tir(added, [blocked], relax.TensorType(shape, layout.dtype))

    def _kernel(self, value: Call, call: KernelCall) -> Expr:
        inputs, backend = list(map(self._value, call.inputs)), self.context.backend
        if backend.prefill_rows:
            rows = _rows_in(inputs[0], call.kernel.src)
            kernel, is_one = _with_rows(call.kernel, rows), rows == 1
            choice, result = backend.choices(kernel, ())[0], blocked_type(kernel.dst)
        else:
            kernel, rows = call.kernel, inputs[0].ty.shape.values[0]
            choice = self._choice(call, is_one := shape_of(inputs[0]) is not None)
            width = kernel.dst.count // kernel.dst.batch
            result = relax.TensorType([rows, width], kernel.dst.dtype)
        if value not in self._constants:
            signature, arrays = backend.prepare(kernel, choice, data_of(self.graph, call))
            self._constants[value] = signature, as_constants(arrays)
        signature, constants = self._constants[value]
        signature = replace(signature, kernel=kernel, rows=1 if is_one else OPEN)
        function = backend.function(signature, choice)
        name = f"{kernel.op.names(kernel)[0]}_{'one_row' if is_one else 'rows'}"
        described, work = describe(self.context, call, choice, open_key(call), name)
        product = (
            (1, int(is_one), kernel.dst.channels, kernel.src.channels)
            if kernel.weight_count
            else None
        )
        uncounted = replace(work, operations=0, needed_operations=0, activation_bytes=0)
        tensors = kernel.tensors("1" if is_one else "n")
        added = self._add(name, function, replace(uncounted, product=product, tensors=tensors))
        self.context.implementations.append(
            replace(described, multiply_adds=0, function=added.name_hint)
        )
        if product and not is_one:
            self.context.open_kernels.setdefault(
                added.name_hint, (self.graph, replace(call, choice=choice))
            )
        return relax.call_tir(added, [*inputs, *constants], result)

    def _choice(self, call: KernelCall, is_one: bool) -> Choice:
        """All three functions use panels of one width, so that the weights are stored once."""
        kernel = call.kernel
        if not isinstance(kernel.op, Conv):
            return replace(call.choice or Choice("window"), chunks=1)
        main = self.main_choices.get(_shape_key(call)) or call.choice or Choice("direct")
        if is_one:
            alone = _with_rows(kernel, 1)
            return Choice(self.context.backend.choices(alone, ())[0].algorithm, 1, main.blocks)
        tuned = self.context.tuned.get(open_key(call))
        if tuned and tuned.blocks == main.blocks and "use_tuned_kernels" in self.context.passes:
            return tuned
        return Choice("direct", min(main.pixels, _MOST_OPEN_ROWS), main.blocks)


def _rows_in(blocked: Expr, layout: Layout) -> int:
    return sizes_of(blocked)[0] // replace(layout, batch=1).count


def _with_rows(kernel: Kernel, rows: int) -> Kernel:
    src, dst, *operands = (
        replace(x, batch=rows) for x in (kernel.src, kernel.dst, *kernel.operands)
    )
    return Kernel(kernel.op, src, dst, tuple(operands))


def _last_row(hidden: te.Tensor) -> te.Tensor:
    _, rows, width = hidden.shape
    return te.compute(
        (1, 1, width), lambda _image, _row, channel: hidden[0, rows - 1, channel], "last_row"
    )
