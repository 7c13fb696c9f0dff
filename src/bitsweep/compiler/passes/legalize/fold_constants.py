"""TVM's constant folding, kept away from code that only the target can run."""

from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm import relax, tirx

from bitsweep.compiler.backends.table import tvm_target
from bitsweep.compiler.context import Context


def fold_constants(context: Context) -> tvm.transform.Pass:
    """TVM compiles what it folds for a plain CPU, and LLVM aborts on another's intrinsics."""

    def is_for_the_target(name: str) -> bool:
        work = context.work.get(name)
        if work is None:
            return False
        return work.kind != "layout" or work.converts or not context.backend.kernels_are_tir

    @tvm.transform.module_pass(opt_level=0, name="FoldConstant")
    def fold(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        kernels = {
            var: f for var, f in module.functions.items() if is_for_the_target(var.name_hint)
        }
        rest = module.clone()
        for var in kernels:
            del rest[var]
        with _our_llvm_options():
            folded = tvm.transform.Sequential([relax.transform.FoldConstant()])(rest)
        folded.update(tvm.IRModule(kernels))
        return folded

    return fold


@contextmanager
def _our_llvm_options() -> Iterator[None]:
    """FoldConstant takes no target, but it looks up its compiler by name."""
    plain = tvm_target({"kind": "llvm"}, None)
    tvm.register_global_func("tirx.build", lambda f, _: tirx.build(f, plain), override=True)
    try:
        yield
    finally:
        tvm.register_global_func("tirx.build", tirx.build, override=True)
