"""TVM's lowering of TIR, without the passes that our own kernels do not need."""

import tvm
from tvm import tirx
from tvm.ir.transform import Pass, PassContext

from bitsweep.compiler.ir.graph import GENERATED

PIPELINE = "bitsweep"
"""Its name, for `tirx.build`."""
UNCHECKED = "bitsweep.unchecked"
"""The attribute of a function whose code need not check its arguments."""
_NEVER = ["tirx.AnnotateEntryFunc"]
"""It would export a function that is compiled alone as `main` too."""
_NOT_FOR_GENERATED = [
    # A generator sizes its own buffers and indices.
    "s_tir.CompactBufferAllocation",
    "tirx.NarrowDataType",
    # LLVM does these again, and faster. The later tirx.StmtSimplify must stay, or kernels take 20
    # times as long, and so must CommonSubexprElim, or pooling takes half as long again.
    "s_tir.StmtSimplify",
    "s_tir.HoistIfThenElse",
    "tirx.RemoveNoOp",
    # These look for what only a schedule writes.
    "s_tir.InjectPermutedLayout",
    "s_tir.InjectSoftwarePipeline",
    "s_tir.InjectVirtualThread",
    "s_tir.LoopPartition",
    "s_tir.LowerThreadAllreduce",
    "s_tir.ThreadSync",
]
"""Together they would be most of its lowering."""


def _pipeline() -> tuple[Pass, ...]:
    standard, *finishing = tirx.get_tir_pipeline("default")

    def lower(module: tvm.IRModule, outer: PassContext) -> tvm.IRModule:
        generated = tirx.transform.Filter(lambda function: GENERATED in function.attrs)
        others = tirx.transform.Filter(lambda function: GENERATED not in function.attrs)
        lowered = tvm.IRModule(attrs=module.attrs)
        for select, skipped in ((generated, _NOT_FOR_GENERATED), (others, [])):
            disabled = [*outer.disabled_pass, *_NEVER, *skipped]
            if (selected := select(module)).functions:
                with PassContext(outer.opt_level, list(outer.required_pass), disabled):
                    lowered.update(standard(selected))
        unchecked = tirx.transform.Filter(lambda function: UNCHECKED in function.attrs)(lowered)
        lowered.update(tirx.transform.SkipAssert()(unchecked))
        return lowered

    return tvm.transform.module_pass(lower, opt_level=0, name="LowerTir"), *finishing


tirx.register_tir_pipeline(PIPELINE, _pipeline)
