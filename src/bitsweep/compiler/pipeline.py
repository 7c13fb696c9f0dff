"""The compiler: one ordered list of passes, ours and TVM's."""

from __future__ import annotations

import tvm
from tvm import relax
from tvm.ir.transform import Pass, Sequential
from tvm.relax import transform

from bitsweep.compiler.context import Context
from bitsweep.compiler.passes.cancel_layouts import cancel_layouts
from bitsweep.compiler.passes.choose_kernels import choose_by_rule, use_tuned_kernels
from bitsweep.compiler.passes.emit_kernels import emit_kernels
from bitsweep.compiler.passes.fuse_epilogues import fuse_epilogues
from bitsweep.compiler.passes.keep_bfloat_rounding import keep_bfloat_rounding
from bitsweep.compiler.passes.lower_integers import lower_integers
from bitsweep.compiler.passes.lower_narrow_floats import lower_narrow_floats
from bitsweep.compiler.passes.record_fallbacks import record_fallbacks
from bitsweep.compiler.passes.record_work import record_work
from bitsweep.compiler.passes.restate_convolutions import restate_convolutions
from bitsweep.compiler.passes.schedule_generic import schedule_generic
from bitsweep.compiler.passes.select_kernels import select_kernels
from bitsweep.compiler.passes.sink_transposes import sink_transposes
from bitsweep.compiler.passes.use_tuned_schedules import use_tuned_schedules
from bitsweep.compiler.passes.wrap_layouts import wrap_layouts

_ALWAYS = None
_Stage = tuple[str | None, Pass]
"""A pass, and the name under which a pass list asks for it."""


def _graph_stages(context: Context) -> list[_Stage]:
    return [
        # 1. Decide what our kernels compute.
        ("select_kernels", transform.DecomposeOpsForInference()),
        ("select_kernels", transform.CanonicalizeBindings()),
        ("select_kernels", sink_transposes()),
        ("select_kernels", restate_convolutions()),
        ("select_kernels", select_kernels()),
        ("lower_integers", lower_integers()),
        ("lower_narrow_floats", lower_narrow_floats()),
        ("fuse_epilogues", fuse_epilogues()),
        # 2. Decide how their tensors are stored.
        (_ALWAYS, wrap_layouts()),
        ("cancel_layouts", cancel_layouts()),
        # 3. Decide how they compute it.
        (_ALWAYS, choose_by_rule(context, with_winograd=False)),
        ("use_winograd", choose_by_rule(context, with_winograd=True)),
        ("use_tuned_kernels", use_tuned_kernels(context)),
    ]


def _lowering_stages(context: Context) -> list[_Stage]:
    return [
        # 4. Generate our kernels and pack their weights.
        (_ALWAYS, emit_kernels(context)),
        # 5. Give every other operator TVM's lowering.
        (_ALWAYS, keep_bfloat_rounding()),
        (_ALWAYS, record_fallbacks(context)),
        (_ALWAYS, relax.backend.DispatchSortScan()),
        (_ALWAYS, transform.LegalizeOps()),
        ("fold_constants", transform.FoldConstant()),
        ("fuse_operators", transform.AnnotateTIROpPattern()),
        ("fuse_operators", transform.FuseOps()),
        ("fuse_operators", transform.FuseTIR()),
        (_ALWAYS, transform.RewriteDataflowReshape()),
        (_ALWAYS, transform.DeadCodeElimination()),
        (_ALWAYS, record_work(context)),
    ]


def _final_stages(context: Context) -> list[_Stage]:
    return [
        # 6. Schedule those, and lower to the virtual machine.
        (_ALWAYS, use_tuned_schedules(context)),
        ("schedule_generic", schedule_generic(context)),
        (_ALWAYS, transform.ToNonDataflow()),
        (_ALWAYS, transform.RemovePurityChecking()),
        (_ALWAYS, transform.CallTIRRewrite()),
        ("plan_memory", transform.StaticPlanBlockMemory()),
        (_ALWAYS, transform.LowerAllocTensor()),
        (_ALWAYS, transform.KillAfterLastUse()),
        (_ALWAYS, transform.LowerRuntimeBuiltin()),
        (_ALWAYS, transform.ComputePrimValue()),
        (_ALWAYS, transform.VMShapeLower()),
        (_ALWAYS, transform.AttachGlobalSymbol()),
    ]


def _run(module: tvm.IRModule, context: Context, stages: list[_Stage]) -> tvm.IRModule:
    wanted = [stage for name, stage in stages if name is _ALWAYS or name in context.passes]
    with context.target:
        return Sequential(wanted)(module)


def plan_kernels(module: tvm.IRModule, context: Context) -> tvm.IRModule:
    """Run the passes up to the point where every kernel is described but none is generated."""
    return _run(module, context, _graph_stages(context))


def lower_operators(planned: tvm.IRModule, context: Context) -> tvm.IRModule:
    """Go on to the point where every operator is a function, and only ours are scheduled."""
    return _run(planned, context, _lowering_stages(context))


def lower(module: tvm.IRModule, context: Context) -> tvm.IRModule:
    functions = lower_operators(plan_kernels(module, context), context)
    return _run(functions, context, _final_stages(context))
