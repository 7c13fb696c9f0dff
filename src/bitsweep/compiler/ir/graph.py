"""Reading a Relax function, and the one way that our passes rewrite it: a rule for each call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from math import prod

import tvm
from tvm import relax, tirx
from tvm.ir import Call, Expr, GlobalVar, Op, Var

from bitsweep.compiler.ir.ranges import Ranges
from bitsweep.program.entries import entries_of

OPAQUE_PATTERN = 8
"""As a function's `op_pattern`, it keeps TVM from fusing the function."""
GENERATED = "bitsweep.generated"
"""The attribute of a function that one of our generators wrote."""


def op_name(value: Expr | None) -> str:
    """The operator that a value calls, such as "nn.conv2d"; empty if there is none."""
    if isinstance(value, Call) and isinstance(value.op, Op):
        return str(value.op.name).removeprefix("relax.")
    return ""


def shape_of(value: Expr) -> tuple[int, ...] | None:
    """None unless the value is a tensor of known sizes."""
    shape = value.ty.shape if isinstance(value.ty, relax.TensorType) else None
    if not isinstance(shape, relax.ShapeExpr):
        return None
    if not all(isinstance(size, tirx.IntImm) for size in shape.values):
        return None
    return tuple(int(size) for size in shape.values)


def sizes_of(value: Expr) -> list[int]:
    """Of a tensor whose sizes are known."""
    return [int(size) for size in value.ty.shape.values]


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype.dtype)


def generic_functions(module: tvm.IRModule) -> list[tuple[GlobalVar, tirx.PrimFunc]]:
    """Those that TVM lowered and that have no schedule yet."""
    return [
        (name, function)
        for name, function in module.functions_items()
        if isinstance(function, tirx.PrimFunc) and not function.attrs.get("tirx.is_scheduled")
    ]


def parameter_types(function: tirx.PrimFunc) -> list[tuple[tuple[int, ...], str]] | None:
    """Each argument's shape and type. None unless all are tensors of known sizes."""
    tensors = [p for p in function.params if isinstance(p.ty, tirx.BufferType)]
    sizes = [size for tensor in tensors for size in tensor.shape]
    if len(tensors) < len(function.params) or not all(isinstance(s, tirx.IntImm) for s in sizes):
        return None
    return [(tuple(map(int, tensor.shape)), str(tensor.dtype)) for tensor in tensors]


def argument_bytes(function: tirx.PrimFunc) -> int:
    tensors = parameter_types(function) or []
    return sum(prod(shape) * tvm.DataType(dtype).itemsize for shape, dtype in tensors)


class Graph:
    """The function that a rule is rewriting.

    Variables survive a rewrite, so `readers` tells who reads one in the original function, while
    `value` gives what it is bound to now.
    """

    def __init__(self, module: tvm.IRModule, name: str | GlobalVar = "main") -> None:
        self.builder = relax.BlockBuilder(module)
        self._name, self.function = name, module[name]
        self._values: dict[Var, Expr] = {}
        self._readers: dict[Var, list[Var | None]] = defaultdict(list)
        self._emitted: list[relax.Binding] = []
        self._new_variable: type[Var] = relax.DataflowVar
        for block in self.function.body.blocks:
            for binding in block.bindings:
                value = self._values[binding.var] = binding.value
                # Argument by argument, so that x + x counts as two readers.
                for part in value.args if isinstance(value, Call) else [value]:
                    for read in relax.analysis.free_vars(part):
                        self._readers[read].append(binding.var)
        for returned in relax.analysis.free_vars(self.function.body.body):
            self._readers[returned].append(None)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges.of(self.function)

    @property
    def is_main(self) -> bool:
        return getattr(self._name, "name_hint", self._name) == "main"

    def value(self, expr: Expr) -> Expr:
        """What a variable is bound to. Inputs and constants are their own value."""
        while isinstance(expr, Var) and expr in self._values:
            expr = self._values[expr]
        return expr

    def calls(self) -> list[tuple[Var, Call]]:
        return [(var, value) for var, value in self._values.items() if isinstance(value, Call)]

    def readers(self, var: Var) -> list[Var]:
        return [reader for reader in self._readers[var] if reader is not None]

    def has_one_reader(self, var: Var) -> bool:
        return len(self._readers[var]) == 1

    def emit(self, value: Expr) -> Var:
        """Bind a value just before the binding that is being rewritten."""
        value = self.builder.normalize(value)
        var = self._new_variable("value", value.ty)
        self._bind(var, value)
        return var

    def _bind(self, var: Var, value: Expr) -> None:
        self._values[var] = value
        self._emitted.append(relax.VarBinding(var, value))

    def rewritten(self, rule: Rule) -> tvm.IRModule:
        blocks = []
        for block in self.function.body.blocks:
            self._emitted = []
            is_dataflow = isinstance(block, relax.DataflowBlock)
            self._new_variable = relax.DataflowVar if is_dataflow else relax.Var
            for binding in block.bindings:
                is_call = isinstance(binding, relax.VarBinding) and isinstance(binding.value, Call)
                value = rule(self, binding.var, binding.value) if is_call else None
                if value is None:
                    self._emitted.append(binding)
                else:
                    self._bind(binding.var, self.builder.normalize(value))
            blocks.append(type(block)(self._emitted))
        main = self.function
        body = relax.SeqExpr(blocks, main.body.body)
        function = relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs)
        module = self.builder.get()
        module[self._name] = self.builder.normalize(function)
        return module


Rule = Callable[[Graph, Var, Call], Expr | None]
"""Given a binding, returns a new value of the same type for it, or None to keep it."""


def rewriting_pass(name: str, rule: Rule) -> tvm.transform.Pass:
    """A pass that applies a rule to every call in order, then drops what is unused."""

    def transform(module: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
        for entry in entries_of(module):
            module = Graph(module, entry).rewritten(rule)
        module = relax.transform.CanonicalizeBindings()(module)
        return relax.transform.DeadCodeElimination()(module)

    return tvm.transform.module_pass(transform, opt_level=0, name=name)
