"""An embedding table that is also a dense layer's weights, as a language model's head often is."""

import numpy as np
from tvm.ir import Call

from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import evaluate, is_constant, narrow_and_scales
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, shape_of


def tied_kernel(graph: Graph, lookup: Call) -> KernelCall | None:
    """The kernel whose weights are just the numbers of the table that this call reads rows of."""
    if op_name(lookup) != "take" or lookup.attrs.axis != 0 or dtype_of(lookup) != "float32":
        return None
    table = lookup.args[0]
    if not is_constant(graph, table):
        return None
    for call in KernelCall.all_in(graph):
        if call.weights is None or shape_of(call.weights) != (*(shape_of(table) or ()), 1, 1):
            continue
        conv, weights = call.kernel.conv, evaluate(graph, call.weights)[..., 0, 0]
        if conv.source.rounds_blocks and (narrow := narrow_and_scales(graph, table)):
            scales = evaluate(graph, call.scales).reshape(len(weights), -1, 1)
            by_group = narrow[1].reshape(len(weights), -1, conv.weights.stored.group)
            if np.array_equal(narrow[0], weights) and (by_group == scales).all():
                return call
        is_plain = conv.weights.dtype == "float32" and not conv.weights.storage and conv.groups == 1
        if is_plain and np.array_equal(evaluate(graph, table), weights):
            return call
    return None
