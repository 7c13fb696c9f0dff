"""A parallel, vectorized schedule for whatever TVM lowered itself."""

from math import prod

import tvm
from tvm import s_tir, tirx
from tvm.ir import Expr, TensorLoad
from tvm.s_tir.dlight import try_inline
from tvm.s_tir.dlight.analysis import SBlockInfo, normalize_prim_func
from tvm.s_tir.schedule import SBlockRV
from tvm_ffi import structural_walk

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.graph import generic_functions

_WORTH_THREADS = 4096
_TASKS_PER_THREAD = 16
_FEWEST_LANES = 4
_USUAL_OPEN_SIZE = 128


def schedule_generic(context: Context) -> tvm.transform.Pass:
    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        result = module.clone()
        for name, function in generic_functions(module):
            result[name] = generic_schedule(function, context)
        return result

    return tvm.transform.module_pass(transform, opt_level=0, name="ScheduleGeneric")


def generic_schedule(function: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    schedule = s_tir.Schedule(function)
    blocks = normalize_prim_func(schedule)
    if blocks is None:
        # Opaque loops, such as a sort's, have no axes to reorder.
        return function
    # A stage that feeds a reduction stays: inlined, it would be computed once for every use.
    if not any(block.is_reduction() for block in blocks):
        blocks = try_inline(schedule, blocks)
    for block in blocks:
        _schedule_block(schedule, block, context)
    scheduled = schedule.mod["main"].without_attr("global_symbol")
    return scheduled.with_attr("tirx.is_scheduled", True)


def _length(extent: Expr, if_open: int) -> int:
    return int(extent) if isinstance(extent, tirx.IntImm) else if_open


def _schedule_block(schedule: s_tir.Schedule, block: SBlockInfo, context: Context) -> None:
    loops, kinds = schedule.get_loops(block.block_rv), block.dom_kind()
    extents = [schedule.get(loop).extent for loop in loops]
    if len(loops) != len(kinds) or "O" in kinds or "S" not in kinds:
        return
    spatial = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == "S"]
    reducing = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == "R"]
    width = _length(schedule.get(spatial[-1]).extent, 1)
    lanes = max(n for n in range(1, 2 * context.backend.machine.lanes + 1) if width % n == 0)
    is_awkward = lanes < _FEWEST_LANES
    spatial[-1], row = schedule.split(spatial[-1], [None, width if is_awkward else lanes])
    schedule.reorder(*spatial, row, *reducing)
    if prod(_length(extent, _USUAL_OPEN_SIZE) for extent in extents) >= _WORTH_THREADS:
        outer, count = [], 1
        for loop in spatial:
            if count < _TASKS_PER_THREAD * context.threads:
                outer.append(loop)
                count *= _length(schedule.get(loop).extent, 1)
        schedule.parallel(schedule.fuse(*outer))
    if width < _FEWEST_LANES or _computes_on_booleans(schedule.get(block.block_rv).body):
        _finish(schedule, block.block_rv, len(reducing), None)
        return
    if not is_awkward:
        _finish(schedule, block.block_rv, len(reducing), lanes)
        return
    # TVM needs whole vectors, so the end of each row gets a scalar loop of its own.
    lanes = 2 * context.backend.machine.lanes
    whole, rest = schedule.loop_partition(row, [width - width % lanes, None])
    _finish(schedule, schedule.get_child_blocks(whole)[0], len(reducing), lanes)
    _finish(schedule, schedule.get_child_blocks(rest)[0], len(reducing), None)


def _computes_on_booleans(body: tirx.Stmt) -> bool:
    """Whether it reads stored booleans other than to cast them, which leaves vectorizing to LLVM.

    TVM loads a vector of them as bytes, and then takes each byte for one bit: `not 1` is 254.
    """
    loads: list[TensorLoad] = []
    casts: list[tirx.Cast] = []
    structural_walk(body, [(TensorLoad, loads.append), (tirx.Cast, casts.append)])
    booleans = (load for load in loads if str(load.ty.dtype) == "bool")
    return any(not any(cast.value.same_as(load) for cast in casts) for load in booleans)


def _finish(schedule: s_tir.Schedule, block: SBlockRV, depth: int, lanes: int | None) -> None:
    """Moves the last spatial loop inside the `depth` reducing ones, as a vector of `lanes`."""
    row, *reducing = schedule.get_loops(block)[-depth - 1 :]
    if lanes:
        row = schedule.split(row, [None, lanes])[1]
    schedule.reorder(*reducing, row)
    if lanes:
        schedule.vectorize(row)
    if reducing:
        schedule.decompose_reduction(block, reducing[0])
