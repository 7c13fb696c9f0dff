"""Puts a marker with the real sizes before each matrix product.

The marker only builds a tuple, with a function that every TVM has. Whoever watches the virtual
machine sees its arguments; if nobody does, it is dropped.
"""

from __future__ import annotations

import tvm
from tvm import relax
from tvm.ir import Call, GlobalVar, StringImm

from bitsweep.compiler.context import Context
from bitsweep.runtimes.workloads import MARKER, MARKER_FUNCTION


def record_workloads(context: Context) -> tvm.transform.Pass:
    def marked(function: relax.Function) -> relax.Function:
        blocks = []
        for block in function.body.blocks:
            bindings = []
            for binding in block.bindings:
                callee = binding.value.op if isinstance(binding.value, Call) else None
                work = context.work.get(callee.name_hint) if isinstance(callee, GlobalVar) else None
                if callee is not None and work and work.product:
                    batch, rows, columns, depth = work.product
                    sizes = relax.ShapeExpr(
                        [batch, rows or function.params[0].ty.shape[1], columns, depth]
                    )
                    names = StringImm(MARKER), StringImm(callee.name_hint)
                    marker = relax.BlockBuilder().normalize(
                        Call(
                            relax.ExternFunc(MARKER_FUNCTION),
                            [*names, sizes],
                            ty_args=[relax.AnyType()],
                        )
                    )
                    bindings.append(relax.VarBinding(relax.Var("marker", marker.ty), marker))
                bindings.append(binding)
            blocks.append(relax.BindingBlock(bindings))
        body = relax.SeqExpr(blocks, function.body.body)
        return relax.Function(
            function.params, body, function.ret_ty, function.is_pure, function.attrs
        )

    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        result = module.clone()
        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                result[name] = marked(function)
        return relax.transform.Normalize()(result)

    return tvm.transform.module_pass(transform, opt_level=0, name="RecordWorkloads")
