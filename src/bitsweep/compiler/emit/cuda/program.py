"""Turns the virtual machine's straight list of calls into launches over one arena."""

import hashlib
from functools import partial
from typing import Any

import tvm
from tvm import relax
from tvm.ir import Call as RelaxCall
from tvm.ir import Expr, GenericConst, GlobalVar

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.cuda.functions import Functions
from bitsweep.compiler.ir.graph import dtype_of, entries_of, op_name, shape_of
from bitsweep.compiler.ir.guards import FAULT_WORDS
from bitsweep.results.cuda import Call, CudaProgram, Entry, Launch, Placed, Space
from bitsweep.support.errors import BitsweepError
from bitsweep.targets.gpu_limits import most_shared_bytes

_ALIGNMENT = 256
_FAULT = Placed(space="arena", offset=0, shape=(FAULT_WORDS,), dtype="int64")
"""Where every guard reports, and the session looks."""
_WITHOUT_EFFECT = (
    *("null_value", "vm.kill_object", "vm.builtin.check_tensor_info", "vm.builtin.match_shape"),
    *("vm.builtin.check_tuple_info", "vm.builtin.make_tuple"),
)


def program_of(module: tvm.IRModule, context: Context) -> tuple[CudaProgram, bytes]:
    """And its weights."""
    planner = _Planner(Functions(module, context))
    entries = {name: planner.entry(name, module[name]) for name in entries_of(module)}
    _require_shared_memory(planner.launches, context.backend.machine.name)
    digest = hashlib.sha256(planner.weights).hexdigest()
    planner.weights[: len(digest)] = digest.encode()
    program = CudaProgram(
        arch=context.backend.machine.name,
        source=planner.functions.source,
        launches=planner.launches,
        entries=entries,
        arena_bytes=planner.arena_bytes,
        weights_bytes=len(planner.weights),
        weights_digest=digest,
        fault_messages=dict(planner.functions.guards.values()),
    )
    return program, bytes(planner.weights)


def _require_shared_memory(launches: list[Launch], arch: str) -> None:
    limit = most_shared_bytes(arch)
    for launch in launches:
        if launch.shared_bytes > limit:
            raise BitsweepError(
                f"{launch.kernel} needs {launch.shared_bytes:,} bytes of shared memory, and {arch} "
                f"has {limit:,}. Compile the model for a GPU that has more, or for a CPU."
            )


def _placed(space: Space, offset: int, tensor: Expr) -> Placed:
    if (shape := shape_of(tensor)) is None:
        raise _not_straight()
    return Placed(space=space, offset=offset, shape=shape, dtype=dtype_of(tensor))


def _not_straight() -> BitsweepError:
    return BitsweepError(
        "The model has a size or a branch that depends on its data, as after NonMaxSuppression, "
        "NonZero or Compress, so it cannot run as one CUDA graph. Export it without that step, or "
        "compile it for a CPU."
    )


class _Planner:
    """The entries take turns in the arena, and share the weights."""

    def __init__(self, functions: Functions) -> None:
        self.functions, self.weights = functions, bytearray(_ALIGNMENT)
        self.launches: list[Launch] = []
        self.arena_bytes = self._used = _ALIGNMENT
        self._constants: dict[bytes, int] = {}
        self._values: dict[Expr, Any] = {}
        self._unwritten: set[Expr] = set()

    def _allocate(self, size: int) -> int:
        offset, self._used = self._used, self._used + size + -size % _ALIGNMENT
        self.arena_bytes = max(self.arena_bytes, self._used)
        return offset

    def _constant(self, constant: GenericConst) -> Placed:
        data = constant.value.numpy().tobytes()
        if (key := hashlib.sha256(data).digest()) not in self._constants:
            self._constants[key] = len(self.weights)
            self.weights += data + bytes(-len(data) % _ALIGNMENT)
        return _placed("weights", self._constants[key], constant)

    def _value(self, expr: Expr) -> Any:
        if isinstance(expr, GenericConst):
            return self._constant(expr)
        if isinstance(expr, relax.Tuple):
            return list(map(self._value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value)[expr.index]
        if expr not in self._values:
            raise _not_straight()
        return self._values[expr]

    def entry(self, name: str, function: relax.Function) -> Entry:
        self._used, first, calls = _ALIGNMENT, len(self.launches), []
        for index, each in enumerate(function.params):
            tensor = self._values[each] = _placed("cache", 0, each)
            if name == "main" or index < 2:
                self._values[each] = _placed("arena", self._allocate(tensor.nbytes), each)
        for binding in (each for block in function.body.blocks for each in block.bindings):
            var, value = binding.var, binding.value
            if not isinstance(value, RelaxCall):
                self._values[var] = self._value(value)
            elif isinstance(value.op, GlobalVar):
                calls.append(self._call(value))
            else:
                self._values[var] = self._builtin(var, value)
        result = self._value(function.body.body)
        outside = partial(filter, lambda each: each.space != "cache")
        return Entry(
            name=name,
            first=first,
            count=len(self.launches) - first,
            inputs=list(outside(map(self._value, function.params))),
            results=list(outside(result if isinstance(result, list) else [result])),
            calls=calls,
        )

    def _builtin(self, var: Expr, call: RelaxCall) -> Any:
        name = op_name(call) or call.op.global_symbol
        if name == "vm.alloc_storage" and isinstance(size := call.args[0], relax.ShapeExpr):
            return self._allocate(int(size.values[0]))
        if name == "vm.alloc_tensor":
            self._unwritten.add(var)
            return _placed("arena", self._value(call.args[0]) + int(call.args[1]), var)
        if name == "vm.builtin.reshape":
            source = self._value(call.args[0])
            return _placed(source.space, source.offset, var)
        if name in _WITHOUT_EFFECT:
            return None
        raise _not_straight()

    def _call(self, call: RelaxCall) -> Call:
        name, first = call.op.name_hint, len(self.launches)
        tensors = list(map(self._value, call.args))
        if name in self.functions.guards:
            tensors[-1] = _FAULT
            self._unwritten.discard(call.args[-1])
        self.launches += self.functions.launches(name, tensors, self._allocate)
        results = [self._values[each] for each in call.args if each in self._unwritten]
        self._unwritten.difference_update(call.args)
        return Call(name=name, first=first, count=len(self.launches) - first, results=results)
