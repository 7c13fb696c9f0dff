"""Makes a reshape a view of its source, in place of a copy."""

import tvm
from tvm import relax
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.ir.graph import Graph
from bitsweep.program.entries import entries_of


def view_reshapes() -> tvm.transform.Pass:
    def apart(graph: Graph, var: Var, call: Call) -> Expr | None:
        # TVM's pass leaves out the binding of a function's only result.
        return None if isinstance(var, relax.DataflowVar) else graph.emit(call)

    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        for name in entries_of(module):
            module = Graph(module, name).rewritten(apart)
        return relax.transform.CanonicalizeBindings()(
            relax.transform.RewriteDataflowReshape()(module)
        )

    return tvm.transform.module_pass(transform, opt_level=0, name="ViewReshapes")
