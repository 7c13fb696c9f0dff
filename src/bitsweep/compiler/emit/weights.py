"""Keeps a library's large constants where the loader maps them.

TVM would serialize them with the virtual machine, and copy them three times as it loads that.
"""

import hashlib
from pathlib import Path

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.ir import Call, Expr, GenericConst, GlobalVar, Var

from bitsweep.compiler.emit.objects import compile_object
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.markers import WEIGHT_FUNCTION

_FEWEST_BYTES = 2**14
"""Smaller ones stay with the machine, as looking one up is a call at every run."""
_ALIGNMENT = 64


class MappedWeights:
    def __init__(self) -> None:
        self._numbers: dict[tuple[object, ...], int] = {}
        self._tensors: list[tvm.runtime.Tensor] = []

    def taken_from(self, module: tvm.IRModule) -> tvm.IRModule:
        """Its kernels' calls ask the library for them."""
        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                module = Graph(module, name).rewritten(self._look_up)
        return module

    def _look_up(self, graph: Graph, _var: Var, call: Call) -> Expr | None:
        def argument(value: Expr) -> Expr:
            if not isinstance(value, GenericConst) or not isinstance(value.ty, relax.TensorType):
                return value
            if (array := value.value.numpy()).nbytes < _FEWEST_BYTES:
                return value
            key = array.shape, array.dtype, hashlib.sha256(array.view(np.uint8)).digest()
            if key not in self._numbers:
                self._numbers[key] = len(self._tensors)
                self._tensors.append(value.value)
            number = tirx.const(self._numbers[key], "int64")
            return graph.emit(Call(relax.ExternFunc(WEIGHT_FUNCTION), [number], ty_args=[value.ty]))

        is_kernel = isinstance(call.op, GlobalVar)
        return Call(call.op, list(map(argument, call.args))) if is_kernel else None

    def object_file(self, folder: Path, compiler: str) -> Path:
        """With the constants, and the function that gives each."""
        shapes, tensors = [], []
        with (folder / "weights.bin").open("wb") as file:
            for number, tensor in enumerate(self._tensors):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                kind = tvm.DataType(str(tensor.dtype))
                shapes.append(f"int64_t shape{number}[] = {{{', '.join(map(str, tensor.shape))}}};")
                tensors.append(
                    f"{{kWeights + {file.tell()}, {{kDLCPU, 0}}, {len(tensor.shape)}, "
                    f"{{{kind.type_code}, {kind.bits}, 1}}, shape{number}}},"
                )
                file.write(tensor.numpy().tobytes())
        table = "\n".join([*shapes, "DLTensor kTensors[] = {", *tensors, "{}};"])
        (source := folder / "weights.cc").write_text(
            f"""\
#include <tvm/ffi/c_api.h>
asm(".pushsection .rodata\\n.balign {_ALIGNMENT}\\n"
    ".Lweights: .incbin \\"weights.bin\\"\\n.popsection");
extern char kWeights[] asm(".Lweights") __attribute__((visibility("hidden")));
namespace {{
{table}
}}
extern "C" int __tvm_ffi_{WEIGHT_FUNCTION}(void*, const TVMFFIAny* number, int, TVMFFIAny* found) {{
  found->type_index = kTVMFFIDLTensorPtr;
  found->v_ptr = kTensors + number->v_int64;
  return 0;
}}
"""
        )
        return compile_object(compiler, source, folder)
