"""Generates the kernel of one attention, with a key-value cache or without."""

from dataclasses import replace
from math import prod

import numpy as np
from tvm import relax, tirx
from tvm.ir import Expr

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.ranges import form_of
from bitsweep.results.compilation import Implementation, Work


def attention_call(
    builder: relax.BlockBuilder,
    context: Context,
    graph: Graph,
    op: Attention,
    tensors: list[Expr],
    stored: tuple[Expr, Expr] | None = None,
) -> Expr:
    """With the positions and the cache as `stored`, the call gives the cache and the result."""
    forms = tuple(form_of(each) or () for each in tensors)
    numbers = {size: -1 - index for index, size in enumerate(dict.fromkeys(sum(forms, ())))}
    forms = tuple(tuple(numbers[size] if size < 0 else size for size in each) for each in forms)
    decoder, result = context.decoder if stored else None, op.call(*tensors).ty_args[0]
    function: tirx.PrimFunc = context.backend.attention(replace(op, layer=None), forms, decoder)
    name = f"{op.label}_cached" if stored else op.label
    added = builder.add_func(function.without_attr("global_symbol"), f"{name}_")
    shapes = [graph.ranges.shape(each) or () for each in tensors]
    count = 0 if stored else op.multiply_adds(shapes[0][0], shapes[0][1], shapes[1][1])
    how = f"attention in tiles; float32 multiply-add for {context.backend.machine.name}"
    reason = "two products around a softmax" + ", with rotary embedding" * op.rotates
    context.work[added.name_hint] = Work(
        how,
        2 * count,
        2 * count,
        activation_bytes=0 if stored else 16 * prod(shapes[0][:2]) * op.key_heads * op.size,
        operators=(name,),
        algorithm="attention",
        reason=reason,
    )
    context.implementations.append(
        Implementation(name, how, reason, count, arithmetic="fp32", function=added.name_hint)
    )
    if not stored:
        return relax.call_tir(added, tensors, result)
    (positions, cache), layer = stored, relax.const(np.array([op.layer], np.int32))
    arguments = [*tensors, positions, layer, cache]
    return relax.call_tir_inplace(added, arguments, [len(arguments) - 1, -1], [cache.ty, result])
