"""Gives a GPU's CumSum a thread for each sum.

Of TVM's two scans, one needs the threads of a warp to stay in step, which CUDA does not promise,
and the other leaves its last addition to the host.
"""

from math import prod

import tvm
from tvm import relax, tirx
from tvm.ir import Call, Expr, Var
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import flat
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, rewriting_pass
from bitsweep.compiler.ir.ranges import form_of, shape_with_variables

_THREADS = 128


def lower_cumulative_sums() -> tvm.transform.Pass:
    return rewriting_pass("LowerCumulativeSums", _lower)


def _lower(graph: Graph, _var: Var, call: Call) -> Expr | None:
    if op_name(call) != "cumsum" or not (form := form_of(call)):
        return None
    shape = shape_with_variables(form)
    given = graph.emit(relax.op.reshape(call.args[0], call.ty.shape))
    axis, dtype = int(call.attrs.axis or 0) % len(shape), dtype_of(call)
    length, stride = shape[axis], prod(shape[axis + 1 :])
    count = prod(shape[:axis]) * stride
    blocks = (count + _THREADS - 1) // _THREADS
    with V.prim_func() as builder:
        whole_source = T.arg("source", T.Buffer(shape, dtype_of(given)))
        whole_out = T.arg("out", T.Buffer(shape, dtype))
        with V.body():
            source, out = flat(whole_source, shape, dtype_of(given)), flat(whole_out, shape, dtype)
            with (
                T.thread_binding(0, blocks, thread="blockIdx.x") as block,
                T.thread_binding(0, _THREADS, thread="threadIdx.x") as thread,
                V.when((position := block * _THREADS + thread) < count),
            ):
                total = T.alloc_buffer((1,), dtype, scope="local")
                V.store(total, 0, tirx.const(0, dtype))
                with T.serial(length) as step:
                    at = (position // stride * length + step) * stride + position % stride
                    summed = total[0] + tirx.Cast(dtype, source[at])
                    V.store(out, at, total[0] if call.attrs.exclusive else summed)
                    V.store(total, 0, summed)
    function = graph.builder.add_func(builder.get().without_attr("global_symbol"), "cumsum")
    return relax.call_tir(function, [given], call.ty)
