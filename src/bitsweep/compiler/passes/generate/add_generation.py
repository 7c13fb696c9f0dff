"""Makes a language model's functions from its body, once that has been through the passes.

`prefill` and `decode` take tokens [1, n], the position of the first [1], and the cache. They write
to the cache, and give the last token's logits and the cache. `prefill` leaves n open; `decode`
fixes it at 1. A backend with `prefill_rows` has a body for each of these two, and its runtime
cuts a prompt to fit.
"""

from dataclasses import replace

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.ir import Expr, Var

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.ranges import Ranges, with_ranges
from bitsweep.compiler.passes.generate.emit_attention import attention_call
from bitsweep.program.entries import with_states
from bitsweep.results.compilation import Work
from bitsweep.results.decoder import Decoder


def add_generation(context: Context) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        if not (decoder := context.decoder):
            return module
        builder, names = relax.BlockBuilder(module), ["prefill", "decode"]
        if context.backend.prefill_rows:
            bodies = {name: module[name] for name in names}
        else:
            bodies = {name: _specialized(module["main"], name) for name in ("main", *names)}
        functions = {
            name: _Writer(builder, context, decoder, body).function(is_cached=name != "main")
            for name, body in bodies.items()
        }
        module = builder.get()
        for name, function in functions.items():
            own = function.with_attr("global_symbol", name)
            module[name] = relax.utils.copy_with_new_vars(own)
        return relax.transform.Normalize()(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="AddGeneration")


def _specialized(body: relax.Function, name: str) -> relax.Function:
    (batch, tokens), rows = body.params[0].ty.shape.values, body.params[2].ty.shape.values[1]
    ranges = {var.name: own for var, own in Ranges.of(body).variables.items()}
    sizes = {rows: tokens} if name == "main" else {batch: 1, rows: 1, tokens: 1}
    if name == "main":
        ranges[tokens.name] = ranges[rows.name]
    elif name == "prefill":
        del sizes[tokens]
    sizes = {var: size for var, size in sizes.items() if isinstance(var, Var)}
    return with_ranges(body.bind_symbolic_vars(sizes), ranges)


class _Writer:
    def __init__(
        self, builder: relax.BlockBuilder, context: Context, decoder: Decoder, body: relax.Function
    ) -> None:
        self._builder, self._context, self._decoder, self._body = builder, context, decoder, body
        self._graph = Graph(tvm.IRModule({"main": body}))
        self._bindings: list[relax.Binding] = []

    def _bind(self, value: Expr, var: Var | None = None) -> Var:
        value = self._builder.normalize(value)
        var = relax.Var("value", value.ty) if var is None else var
        self._bindings.append(relax.VarBinding(var, value))
        return var

    def _added(self, function: tirx.PrimFunc, name: str, work: Work) -> Expr:
        added = self._builder.add_func(function.without_attr("global_symbol"), f"{name}_")
        self._context.work[added.name_hint] = work
        return added

    def function(self, is_cached: bool) -> relax.Function:
        checked, positions, rows = self._body.params
        logits, final = self._graph.value(self._body.body.body).fields
        tokens = relax.Var("input_ids", checked.ty)
        first = relax.Var("first", relax.TensorType([1], "int64"))
        cache = given = relax.Var("cache", relax.TensorType(self._decoder.cache_shape, "float32"))
        check = self._context.backend.checked_positions(self._decoder, checked.ty.shape.values[1])
        check = self._added(check, "check_tokens", Work("bounds check", kind="layout"))
        start = first if is_cached else relax.const(np.zeros(1, np.int64), "int64")
        both = self._bind(relax.call_tir(check, [tokens, start], [checked.ty, positions.ty]))
        for index, var in enumerate((checked, positions)):
            self._bind(both[index], var)
        early, late = self._parted(rows)
        for binding in early:
            if not (found := Attention.match(binding.value)):
                self._bindings.append(binding)
                continue
            stored = (positions, cache) if is_cached else None
            call = attention_call(self._builder, self._context, self._graph, *found, stored)
            if is_cached:
                pair = self._bind(call)
                cache, call = self._bind(pair[0]), pair[1]
            self._bind(call, binding.var)
        self._bind(self._last_row(final, rows) if is_cached else final, rows)
        self._bindings += late
        result = relax.Var(
            "result", relax.TupleType([logits.ty, cache.ty]) if is_cached else logits.ty
        )
        self._bind(relax.Tuple([logits, cache]) if is_cached else logits, result)
        body = relax.SeqExpr([relax.DataflowBlock(self._bindings)], result)
        parameters = [tokens, first, given] if is_cached else [tokens]
        function = relax.Function(parameters, body, result.ty, True, self._body.attrs)
        function = function.with_attr("num_input", len(parameters))
        return with_states(function, given.name) if is_cached else function

    def _parted(self, rows: Var) -> tuple[list[relax.Binding], list[relax.Binding]]:
        """Those that lead to the final state, and those that read its rows."""
        early, late, later = [], [], {rows}
        for binding in (each for block in self._body.body.blocks for each in block.bindings):
            if binding.var.same_as(self._body.body.body):
                continue
            if later.isdisjoint(relax.analysis.free_vars(binding.value)):
                early.append(binding)
            else:
                late.append(binding)
                later.add(binding.var)
        return early, late

    def _last_row(self, final: Expr, rows: Var) -> Expr:
        count = final.ty.shape.values[1]
        tokens = count if isinstance(count, tirx.IntImm) else tirx.Var("tokens", "int64")
        state = te.placeholder((1, tokens, rows.ty.shape.values[2]), "float32", "state")
        last = te.compute(
            rows.ty.shape.values, lambda _a, _b, i: state[0, tokens - 1, i], "last_row"
        )
        work = replace(Work("TVM's lowering"), kind="generic")
        return relax.call_tir(
            self._added(te.create_prim_func([state, last]), "last_row", work), [final], rows.ty
        )
