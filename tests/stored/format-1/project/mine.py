# mine.py
import tvm
from tvm import s_tir, te


def unroll_loops(steps):
    """A pass is a function that returns a TVM pass."""

    @tvm.tirx.transform.prim_func_pass(opt_level=0, name="UnrollLoops")
    def mark(function, module, context):
        schedule = s_tir.Schedule(function)
        for block in schedule.get_child_blocks(schedule.get_sblock("root")):
            for loop in schedule.get_loops(block)[:1]:
                schedule.annotate(loop, "pragma_auto_unroll_max_step", steps)
        return function.with_body(schedule.mod["main"].body)

    return mark


def matmul(operator):
    """A kernel generator is offered every operator, and returns a PrimFunc or None."""
    if operator.name != "matmul" or any(len(shape) != 2 for shape, _ in operator.inputs):
        return None
    a, b = (te.placeholder(shape, dtype) for shape, dtype in operator.inputs)
    k = te.reduce_axis((0, a.shape[1]))
    c = te.compute(operator.output[0], lambda i, j: te.sum(a[i, k] * b[k, j], k), name="c")
    schedule = s_tir.Schedule(te.create_prim_func([a, b, c]))
    rows, columns, depth = schedule.get_loops(schedule.get_sblock("c"))
    schedule.reorder(rows, depth, columns)
    return schedule.mod["main"]
