"""Generates the kernel of a decoder's attention, with a key-value cache or without."""

from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.ir import Expr

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.plain import PlainCall
from bitsweep.compiler.passes.generate.emit_plain_kernels import add_plain_kernel


def attention_call(
    builder: relax.BlockBuilder,
    context: Context,
    graph: Graph,
    op: Attention,
    tensors: list[Expr],
    stored: tuple[Expr, Expr] | None = None,
) -> Expr:
    """With the positions and the cache as `stored`, the call gives the cache and the result."""
    state = context.decoder.cache_shape if stored and context.decoder else None
    result = op.call(*tensors).ty_args[0]
    call = PlainCall.of(graph, replace(op, layer=None), tensors, result, state)
    added, _ = add_plain_kernel(builder, context, graph, call)
    if not stored:
        return relax.call_tir(added, tensors, result)
    (positions, cache), layer = stored, relax.const(np.array([op.layer], np.int32))
    arguments = [*tensors, positions, layer, cache]
    return relax.call_tir_inplace(added, arguments, [len(arguments) - 1, -1], [cache.ty, result])
