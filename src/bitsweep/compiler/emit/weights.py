"""Keeps a library's constants where the loader maps them.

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

ALIGNMENT = 64
WEIGHTS_SYMBOL = "bitsweep_weights"
WEIGHTS_MARK = "The weights of a bitsweep library follow.".ljust(ALIGNMENT)
_FEWEST_BYTES = 2**14
"""The virtual machine keeps smaller ones itself, as looking one up is a call at every run."""


class MappedWeights:
    def __init__(self) -> None:
        self.size = 0
        self._offsets: dict[tuple[object, ...], int] = {}
        self._tensors: dict[int, tvm.runtime.Tensor] = {}
        self._seen: dict[tvm.runtime.Tensor, int] = {}

    def offset_of(self, tensor: tvm.runtime.Tensor) -> int:
        """Equal tensors are stored once."""
        if tensor not in self._seen:
            array = tensor.numpy()
            key = array.shape, array.dtype, hashlib.sha256(array.ravel().view(np.uint8)).digest()
            if key not in self._offsets:
                self._offsets[key], self._tensors[self.size] = self.size, tensor
                self.size += max(array.nbytes + -array.nbytes % ALIGNMENT, ALIGNMENT)
            self._seen[tensor] = self._offsets[key]
        return self._seen[tensor]

    def taken_from(self, module: tvm.IRModule) -> tvm.IRModule:
        """Its kernels' calls ask the library for the large ones, and for any that it has anyway."""
        numbers = {offset: number for number, offset in enumerate(self._tensors)}

        def look_up(graph: Graph, _var: Var, call: Call) -> Expr | None:
            def argument(value: Expr) -> Expr:
                if not isinstance(value, GenericConst) or not isinstance(
                    value.ty, relax.TensorType
                ):
                    return value
                if value.value not in self._seen and value.value.numpy().nbytes < _FEWEST_BYTES:
                    return value
                number = numbers.setdefault(self.offset_of(value.value), len(numbers))
                function = relax.ExternFunc(WEIGHT_FUNCTION)
                return graph.emit(Call(function, [tirx.const(number, "int64")], ty_args=[value.ty]))

            is_kernel = isinstance(call.op, GlobalVar)
            return Call(call.op, list(map(argument, call.args))) if is_kernel else None

        for name, function in module.functions_items():
            if isinstance(function, relax.Function):
                module = Graph(module, name).rewritten(look_up)
        return module

    def object_file(self, folder: Path, compiler: str) -> Path:
        """With the constants, and the function that gives each."""
        shapes, tensors = [], []
        with (folder / "weights.bin").open("wb") as file:
            for number, (offset, tensor) in enumerate(self._tensors.items()):
                kind = tvm.DataType(str(tensor.dtype))
                sizes = ", ".join(map(str, [*tensor.shape, 0]))
                shapes.append(f"static int64_t shape{number}[] = {{{sizes}}};")
                tensors.append(
                    f"{{{WEIGHTS_SYMBOL} + {offset}, {{kDLCPU, 0}}, {len(tensor.shape)}, "
                    f"{{{kind.type_code}, {kind.bits}, 1}}, shape{number}}},"
                )
                file.seek(offset)
                file.write(tensor.numpy().tobytes())
            file.truncate(self.size)
        table = "\n".join([*shapes, "static DLTensor TENSORS[] = {", *tensors, "{0}};"])
        # On x86 a large section leaves what follows it within reach of 32-bit offsets.
        (source := folder / "weights.c").write_text(
            f"""\
#include <tvm/ffi/c_api.h>
#ifdef __x86_64__
#define SECTION ".lrodata, \\"al\\""
#else
#define SECTION ".rodata"
#endif
__asm__(".pushsection " SECTION "\\n.balign {ALIGNMENT}\\n"
        ".ascii \\"{WEIGHTS_MARK}\\"\\n"
        ".globl {WEIGHTS_SYMBOL}\\n.hidden {WEIGHTS_SYMBOL}\\n"
        "{WEIGHTS_SYMBOL}: .incbin \\"weights.bin\\"\\n.popsection");
extern char {WEIGHTS_SYMBOL}[] __attribute__((visibility("hidden")));
{table}
int __tvm_ffi_{WEIGHT_FUNCTION}(void *self, const TVMFFIAny *number, int count, TVMFFIAny *found) {{
  found->type_index = kTVMFFIDLTensorPtr;
  found->v_ptr = TENSORS + number->v_int64;
  return 0;
}}
"""
        )
        return compile_object(compiler, source, folder)
