"""TVM would add a whole plane in one float32 sum, which loses most of its digits."""

import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, rewriting_pass, shape_of


def expand_group_norms() -> tvm.transform.Pass:
    """Those that no kernel took are averaged one axis at a time."""
    return rewriting_pass("ExpandGroupNorms", _expand)


def _expand(graph: Graph, _var: Var, call: Call) -> Expr | None:
    if op_name(call) != "nn.group_norm" or not (shape := shape_of(call)):
        return None
    op, emit, groups = relax.op, graph.emit, int(call.attrs.num_groups)
    grouped = [groups, shape[1] // groups]

    def mean(value: Expr) -> Expr:
        for axis in range(2, len(shape) + 1):
            value = emit(op.mean(value, [axis], keepdims=True))
        return value

    source = emit(op.reshape(call.args[0], [shape[0], *grouped, *shape[2:]]))
    gain, shift = (emit(op.reshape(e, [*grouped, *[1] * len(shape[2:])])) for e in call.args[1:])
    centred = emit(op.subtract(source, mean(source)))
    epsilon = relax.const(call.attrs.epsilon, dtype_of(call))
    spread = emit(op.sqrt(emit(op.add(mean(emit(op.multiply(centred, centred))), epsilon))))
    scaled = emit(op.multiply(centred, emit(op.divide(gain, spread))))
    return op.reshape(emit(op.add(scaled, shift)), shape)
