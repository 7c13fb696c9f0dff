"""Turns a function's straight list of calls into steps over one arena."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal, TypeAlias

import tvm
from tvm import relax, s_tir, tirx
from tvm.ir import Call, Expr, GenericConst, GlobalVar, Var
from tvm.sym import Analyzer
from tvm_ffi import structural_map, structural_walk

from bitsweep.compiler.emit.weights import ALIGNMENT, MappedWeights
from bitsweep.compiler.ir.graph import dtype_of, op_name

Size: TypeAlias = Expr
"""A whole number, which may depend on the function's open sizes."""


class NotStraightError(Exception):
    """The function has a size or a branch that depends on its data, or calls TVM's runtime."""


@dataclass(frozen=True, eq=False)
class Operand:
    """`offset` counts bytes, or the caller's buffers. A number is its own only size."""

    space: Literal["arena", "weights", "given", "number"]
    offset: int
    shape: tuple[Size, ...]
    dtype: str


@dataclass
class Step:
    """Without a `kernel` it is a copy. `loops` are the lengths of its parallel loops."""

    kernel: str | None
    operands: list[Operand]
    loops: list[Size] = field(default_factory=list)


@dataclass
class Entry:
    """The caller gives the function's parameters and then buffers for its `outputs`.

    `results` are positions among those. No kernel allocates more than `scratch_bytes` itself.
    """

    open_sizes: list[Var]
    steps: list[Step]
    parameters: list[Operand]
    outputs: list[Operand]
    results: list[int]
    arena_bytes: int
    scratch_bytes: int


@dataclass(eq=False)
class _Storage:
    size: Size
    tensors: int = 0
    place: tuple[Any, int] | None = None


@dataclass(frozen=True, eq=False)
class _Tensor:
    storage: _Storage
    shape: tuple[Size, ...]
    dtype: str


def entry_of(module: tvm.IRModule, name: str, weights: MappedWeights) -> Entry:
    """Of a function whose tensors are allocated, but not yet by the virtual machine's builtins."""
    return _Planner(module, module[name], weights).entry()


class _Planner:
    def __init__(
        self, module: tvm.IRModule, function: relax.Function, weights: MappedWeights
    ) -> None:
        self._module, self._function, self._weights = module, function, weights
        self._values: dict[Expr, Any] = {}
        self._calls: list[tuple[str | None, list[Any]]] = []
        self._used, self._scratch, self._open = 0, 0, list[Var]()
        self._needs: dict[str, tuple[list[Size], list[Any]]] = {}
        for index, each in enumerate(function.params):
            self._open += [
                size
                for size in _shape(each)
                if isinstance(size, Var) and not any(map(size.same_as, self._open))
            ]
            storage = _Storage(tirx.const(0, "int64"), place=("given", index))
            self._values[each] = self._tensor(storage, each)

    def entry(self) -> Entry:
        for block in self._function.body.blocks:
            for binding in block.bindings:
                if not isinstance(binding, relax.VarBinding):
                    raise NotStraightError
                self._values[binding.var] = self._bound(binding.var, binding.value)
        result, outputs = self._value(self._function.body.body), list[_Tensor]()
        results = [
            self._returned(each, outputs)
            for each in (result if isinstance(result, list) else [result])
        ]
        steps = [self._step(name, operands) for name, operands in self._calls]
        parameters = [self._operand(self._values[each]) for each in self._function.params]
        buffers = list(map(self._operand, outputs))
        return Entry(self._open, steps, parameters, buffers, results, self._used, self._scratch)

    def _returned(self, tensor: Any, outputs: list[_Tensor]) -> int:
        """A kernel writes straight to the caller's buffer, unless others share its storage."""
        given = [self._values[each] for each in self._function.params]
        if not isinstance(tensor, _Tensor):
            raise NotStraightError
        if tensor in given:
            return given.index(tensor)
        place = "given", len(given) + len(outputs)
        if tensor.storage.place or tensor.storage.tensors > 1:
            copy = replace(tensor, storage=_Storage(tensor.storage.size))
            self._calls.append((None, [tensor, tensor := copy]))
        tensor.storage.place = place
        outputs.append(tensor)
        return place[1]

    def _tensor(self, storage: _Storage, typed: Expr) -> _Tensor:
        return _Tensor(storage, tuple(map(self._size, _shape(typed))), dtype_of(typed))

    def _size(self, size: Expr) -> Size:
        def require_open(var: Var) -> None:
            if not any(map(var.same_as, self._open)):
                raise NotStraightError

        structural_walk(size, (Var, require_open))
        return size

    def _value(self, expr: Expr) -> Any:
        if isinstance(expr, GenericConst) and isinstance(expr.ty, relax.TensorType):
            place = "weights", self._weights.offset_of(expr.value)
            return self._tensor(_Storage(tirx.const(0, "int64"), place=place), expr)
        if isinstance(expr, relax.Tuple):
            return list(map(self._value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value)[expr.index]
        if expr in self._values:
            return self._values[expr]
        if isinstance(expr.ty, tvm.ir.PrimType) and str(expr.ty.dtype) == "int64":
            return Operand("number", 0, (self._size(expr),), "int64")
        raise NotStraightError

    def _bound(self, var: Var, value: Expr) -> Any:
        if not isinstance(value, Call):
            return self._value(value)
        if isinstance(value.op, GlobalVar) and isinstance(self._module[value.op], tirx.PrimFunc):
            self._calls.append((value.op.name_hint, list(map(self._value, value.args))))
            return None
        name = op_name(value)
        if name == "memory.alloc_storage" and isinstance(value.args[0], relax.ShapeExpr):
            return _Storage(self._size(value.args[0].values[0]))
        if name == "memory.alloc_tensor" and int(value.args[1]) == 0:
            (storage := self._value(value.args[0])).tensors += 1
            return self._tensor(storage, var)
        if name == "reshape":
            return self._tensor(self._value(value.args[0]).storage, var)
        raise NotStraightError

    def _operand(self, value: Any) -> Operand:
        if isinstance(value, Operand):
            return value
        if not isinstance(value, _Tensor):
            raise NotStraightError
        if not (storage := value.storage).place:
            storage.place, size = ("arena", self._used), self._largest(storage.size)
            self._used += size + -size % ALIGNMENT
        place: tuple[Any, int] = storage.place
        return Operand(*place, value.shape, value.dtype)

    def _largest(self, size: Size) -> int:
        if isinstance(size, tirx.IntImm):
            return int(size)
        analyzer, bounds = Analyzer(), self._function.attrs.get("tir_var_upper_bound", {})
        for var in self._open:
            if var.name not in bounds:
                raise NotStraightError
            analyzer.bind(var, tvm.ir.Range(tirx.const(0, "int64"), int(bounds[var.name]) + 1))
        return int(analyzer.const_int_bound(size).max_value)

    def _step(self, name: str | None, values: list[Any]) -> Step:
        operands = list(map(self._operand, values))
        if not name:
            return Step(name, operands)
        if name not in self._needs:
            self._needs[name] = _loops_and_buffers(self._module[name])
        (loops, buffers), known = self._needs[name], _sizes_in(self._module[name], operands)
        own = (
            prod(self._largest(_in_terms_of(known, size)) for size in each.shape)
            * tvm.DataType(str(each.dtype)).itemsize
            + ALIGNMENT
            for each in buffers
        )
        self._scratch = max(self._scratch, sum(own))
        return Step(name, operands, [_in_terms_of(known, each) for each in loops])


def _shape(tensor: Expr) -> list[Expr]:
    shape = tensor.ty.shape if isinstance(tensor.ty, relax.TensorType) else None
    if not isinstance(shape, relax.ShapeExpr):
        raise NotStraightError
    return list(shape.values)


def _sizes_in(function: tirx.PrimFunc, operands: list[Operand]) -> dict[Var, Size]:
    return {
        own: size
        for parameter, operand in zip(function.params, operands, strict=True)
        for own, size in zip(
            getattr(parameter.ty, "shape", [parameter]), operand.shape, strict=True
        )
        if isinstance(own, Var)
    }


def _loops_and_buffers(function: tirx.PrimFunc) -> tuple[list[Size], list[Any]]:
    """The lengths of its parallel loops, in their order, and all that it allocates."""
    lengths: list[Size] = []
    buffers: list[Any] = []

    def visit(loop: tirx.For) -> None:
        if loop.kind == tirx.ForKind.PARALLEL:
            lengths.append(loop.extent)

    visitors = [
        (tirx.For, visit),
        (tirx.AllocBuffer, lambda each: buffers.append(each.buffer)),
        (s_tir.SBlock, lambda each: buffers.extend(each.alloc_buffers)),
    ]
    structural_walk(function.body, visitors)
    return lengths, buffers


def _in_terms_of(known: Mapping[Var, Size], length: Expr) -> Size:
    """0 where the operands' shapes do not tell it."""
    if isinstance(length, tirx.IntImm):
        return length
    read: list[Var] = []
    structural_walk(length, (Var, read.append))
    if any(var not in known for var in read):
        return tirx.const(0, "int64")
    return structural_map(length, (Var, known.__getitem__))
