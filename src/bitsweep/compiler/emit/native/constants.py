"""Lets the virtual machine read large constants where the loader maps them.

TVM would serialize them with the machine, and copy them three times as it loads that.
"""

import tvm
from tvm import relax, tirx
from tvm.ir import Call, Expr, GenericConst, GlobalVar, Var

from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.markers import WEIGHT_FUNCTION
from bitsweep.program.tables import braced
from bitsweep.program.weights import WEIGHTS_SYMBOL, WeightStore, bytes_in

_FEWEST_BYTES = 2**14
"""The virtual machine keeps smaller ones itself, as looking one up is a call at every run."""


class MappedConstants:
    def __init__(self, weights: WeightStore) -> None:
        self._weights = weights
        self._numbers: dict[tuple[int, tuple[int, ...], str], int] = {}
        """By offset, shape and type."""

    def taken_from(self, module: tvm.IRModule) -> tvm.IRModule:
        """Its kernels' calls ask the library for the large ones, and for any that it has anyway."""

        def look_up(graph: Graph, _var: Var, call: Call) -> Expr | None:
            if not isinstance(call.op, GlobalVar):
                return None
            return Call(call.op, [self._argument(graph, value) for value in call.args])

        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                module = Graph(module, name).rewritten(look_up)
        return module

    def _argument(self, graph: Graph, value: Expr) -> Expr:
        if not (isinstance(value, GenericConst) and isinstance(value.ty, relax.TensorType)):
            return value
        tensor = value.value
        if tensor not in self._weights and bytes_in(tensor).nbytes < _FEWEST_BYTES:
            return value
        key = self._weights.offset_of(tensor), tuple(tensor.shape), str(tensor.dtype)
        number = tirx.const(self._numbers.setdefault(key, len(self._numbers)), "int64")
        return graph.emit(Call(relax.ExternFunc(WEIGHT_FUNCTION), [number], ty_args=[value.ty]))

    def source(self) -> str:
        """C for the function that gives a constant by its number."""
        shapes, tensors = [], []
        for number, (offset, shape, dtype) in enumerate(self._numbers):
            kind = tvm.DataType(dtype)
            shapes.append(f"static int64_t shape{number}[] = {braced(*shape, 0)};")
            place = f"(char *){WEIGHTS_SYMBOL} + {offset}", braced("kDLCPU", 0)
            layout = len(shape), braced(kind.type_code, kind.bits, 1), f"shape{number}"
            tensors.append(braced(*place, *layout) + ",")
        table = "\n".join([*shapes, "static DLTensor TENSORS[] = {", *tensors, "{0}};"])
        return f"""\
#include <tvm/ffi/c_api.h>
{table}
int __tvm_ffi_{WEIGHT_FUNCTION}(void *self, const TVMFFIAny *number, int count, TVMFFIAny *found) {{
  found->type_index = kTVMFFIDLTensorPtr;
  found->v_ptr = TENSORS + number->v_int64;
  return 0;
}}
"""
