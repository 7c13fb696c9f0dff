"""Keeps a quantized embedding table narrow, and widens only the rows that are looked up."""

from functools import partial

import numpy as np
import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.ir.constants import is_constant, narrow_and_scales
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, rewriting_pass, shape_of
from bitsweep.compiler.ir.packing import scale_group
from bitsweep.compiler.ir.ties import tied_kernel


def lower_embeddings(block: int) -> tvm.transform.Pass:
    return rewriting_pass("LowerEmbeddings", partial(_lower, block))


def _lower(block: int, graph: Graph, _var: Var, call: Call) -> Expr | None:
    if op_name(call) != "take" or call.attrs.axis != 0 or dtype_of(call) != "float32":
        return None
    table, indices = call.args
    is_table = len(shape_of(table) or ()) == 2 and is_constant(graph, table)
    narrow = narrow_and_scales(graph, table) if is_table and not tied_kernel(graph, call) else None
    if not narrow or narrow[0].dtype.kind != "i":
        return None
    (integers, scales), width, last = narrow, narrow[0].shape[1], call.ty.ndim - 1
    low, group = int(integers.min()), scale_group(scales[..., None, None], block)
    if group is None or width % (group or 1) or integers.max() - low > 255:
        return None

    def rows(values: np.ndarray) -> Expr:
        return graph.emit(relax.op.take(relax.const(values, values.dtype.name), indices, 0))

    codes = (integers - low).astype(np.uint8)
    if codes.max() < 16 and width % 2 == 0:
        both = rows(codes[:, : width // 2] | codes[:, width // 2 :] << 4)
        lower = graph.emit(relax.op.bitwise_and(both, relax.const(15, "uint8")))
        upper = graph.emit(relax.op.right_shift(both, relax.const(4, "uint8")))
        picked = graph.emit(relax.op.concat([lower, upper], last))
    else:
        picked = rows(codes)
    numbers = graph.emit(
        relax.op.add(graph.emit(relax.op.astype(picked, "float32")), relax.const(low, "float32"))
    )
    gains = rows(np.ascontiguousarray(scales[:, :: group or width], np.float32))
    return relax.op.multiply(numbers, graph.emit(relax.op.repeat(gains, group or width, last)))
