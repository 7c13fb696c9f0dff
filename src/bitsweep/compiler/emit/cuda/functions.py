"""Each TIR function as CUDA source, and as the launches that one call of it makes.

TVM's own lowering may launch several kernels, in loops. All sizes are known, so its host code is
run here, once.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call, Expr, Var
from tvm.ir.transform import PassContext
from tvm.sym import Analyzer
from tvm.tirx.build import codegen_build
from tvm_ffi import structural_map

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.guards import fault_of
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.results.cuda import Launch, Placed, Space
from bitsweep.support.errors import BitsweepError
from bitsweep.targets.nvcc import capability_of

_DEVICE_KERNEL = 2
_AFTER_THE_SPLIT = "tirx.MakePackedAPI", "tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize"
"""They prepare the host code for LLVM."""
_SHARED = "tirx.use_dyn_shared_memory"
_FLOAT_FORMATS = {"float32": "<f4x", "float64": "<d"}
Allocate = Callable[[int], int]
"""Gives the offset of so many bytes of the arena."""


class Functions:
    def __init__(self, module: tvm.IRModule, context: Context) -> None:
        functions = {
            var.name_hint: each
            for var, each in module.functions_items()
            if isinstance(each, tirx.PrimFunc)
        }
        self._ours = {n: kernel for n, each in functions.items() if (kernel := CudaKernel.of(each))}
        others = {name: each for name, each in functions.items() if name not in self._ours}
        self.guards = {name: fault for name, each in others.items() if (fault := fault_of(each))}
        self._hosts, theirs = _split(others, context)
        self._overlaps = capability_of(context.backend.machine.name) >= 90
        helpers = dict.fromkeys(text for each in self._ours.values() for text in each.helpers)
        own = (each.source(f"{name}_kernel") for name, each in self._ours.items())
        self.source = "\n".join([context.backend.prelude(), *helpers, *own, theirs])

    def launches(self, name: str, tensors: Sequence[Placed], allocate: Allocate) -> list[Launch]:
        if not (own := self._ours.get(name)):
            return list(_HostCode(self._hosts[name], tensors, allocate).run())
        launch = Launch(
            kernel=f"{name}_kernel",
            grid=(own.blocks, 1, 1),
            block=(own.threads, 1, 1),
            shared_bytes=own.shared_bytes,
            overlaps=self._overlaps,
            arguments=[(each.space, each.offset) for each in tensors],
        )
        return [launch]


def _split(
    functions: dict[str, tirx.PrimFunc], context: Context
) -> tuple[dict[str, tirx.PrimFunc], str]:
    """Their host code, and their kernels' source."""
    if not functions:
        return {}, ""
    pipeline, _, finish = tirx.get_tir_pipeline("default")
    outer = PassContext.current()
    disabled = [*outer.disabled_pass, *_AFTER_THE_SPLIT]
    with PassContext(outer.opt_level, outer.required_pass, disabled):
        module = pipeline(tirx.transform.BindTarget(context.target)(tvm.IRModule(functions)))
        hosts = {var.name_hint: each for var, each in module.functions_items()}
        names = [n for n, each in hosts.items() if each.attrs.get("calling_conv") == _DEVICE_KERNEL]
        if not names:
            return hosts, ""
        kernels = finish()(tvm.IRModule({name: hosts.pop(name) for name in sorted(names)}))
        target = kernels[names[0]].attrs["target"]
        return hosts, codegen_build(kernels, target).inspect_source("cuda")


class _HostCode:
    def __init__(
        self, function: tirx.PrimFunc, tensors: Sequence[Placed], allocate: Allocate
    ) -> None:
        self._function, self._allocate, self._analyzer = function, allocate, Analyzer()
        self._numbers: dict[Var, Expr] = {}
        self._pointers: dict[Var, tuple[Space, int]] = {}
        for buffer, tensor in zip(function.params, tensors, strict=True):
            self._pointers[buffer] = tensor.space, tensor.offset
            sizes = zip([*buffer.shape, buffer.elem_offset], [*tensor.shape, 0], strict=True)
            self._numbers |= {
                name: tirx.const(size, name.ty.dtype)
                for name, size in sizes
                if isinstance(name, Var)
            }

    def run(self) -> Iterator[Launch]:
        return self._statement(self._function.body)

    def _refuse(self) -> BitsweepError:
        return BitsweepError(
            f"{self._function.attrs['global_symbol']} needs the CPU while it runs, so it cannot be "
            "part of a CUDA graph. Compile the model for a CPU."
        )

    def _number(self, expr: Expr) -> Any:
        known = structural_map(expr, (Var, lambda var: self._numbers.get(var, var)))
        if not isinstance(value := self._analyzer.simplify(known), tirx.IntImm | tirx.FloatImm):
            raise self._refuse()
        return value

    def _argument(self, expr: Expr) -> tuple[Space, int]:
        if isinstance(expr, Call) and expr.op.name == "tirx.buffer_data":
            return self._pointers[expr.args[0]]
        number = self._number(expr)
        if layout := _FLOAT_FORMATS.get(str(number.ty.dtype)):
            return "number", int.from_bytes(struct.pack(layout, number.value), "little")
        return "number", int(number.value) % 2**64

    def _statement(self, statement: Any) -> Iterator[Launch]:
        match statement:
            case tirx.SeqStmt():
                for each in statement.seq:
                    yield from self._statement(each)
            case tirx.AttrStmt():
                yield from self._statement(statement.body)
            case tirx.Bind():
                self._numbers[statement.var] = self._number(statement.value)
            case tirx.AllocBuffer(buffer=buffer):
                count = prod(self._number(size).value for size in buffer.shape)
                size = count * tvm.DataType(str(buffer.dtype)).itemsize
                self._pointers[buffer] = "arena", self._allocate(size)
            case tirx.DeclBuffer():
                self._pointers[statement.buffer] = self._argument(statement.data)
            case tirx.For(loop_var=counter):
                first = self._number(statement.min).value
                for index in range(first, first + self._number(statement.extent).value):
                    self._numbers[counter] = tirx.const(index, counter.ty.dtype)
                    yield from self._statement(statement.body)
            case tirx.IfThenElse():
                is_true = self._number(statement.condition).value
                if (branch := statement.then_case if is_true else statement.else_case) is not None:
                    yield from self._statement(branch)
            case tirx.Evaluate(value=Call() as call) if call.op.name == "tirx.call_ffi_kernel":
                yield from self._launch(call)
            case tirx.Evaluate(value=tirx.IntImm()):
                pass
            case _:
                raise self._refuse()

    def _launch(self, call: Call) -> Iterator[Launch]:
        name, *values = call.args
        tags = list(call.attrs.launch_params)
        count = len(values) - len(tags)
        sizes = {tag: self._number(x).value for tag, x in zip(tags, values[count:], strict=True)}
        grid, block = (
            tuple(sizes.get(f"{kind}Idx.{axis}", 1) for axis in "xyz")
            for kind in ("block", "thread")
        )
        if all(grid):
            yield Launch(
                kernel=name.value,
                grid=grid,
                block=block,
                shared_bytes=sizes.get(_SHARED, 0),
                overlaps=False,
                arguments=list(map(self._argument, values[:count])),
            )
