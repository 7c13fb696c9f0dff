"""Intel's AMX: one instruction multiplies 16 rows of 64 bytes by 16 columns.

These are LLVM's numbered intrinsics. It allocates no tile, and keeps the calls in their order.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np
from tvm import tirx
from tvm.ir import Expr
from tvm.tirx import Buffer
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels import bfloat
from bitsweep.compiler.backends.cpu.microkernels.interface import Microkernel, Run, Tile
from bitsweep.formats import ACTIVATION_BLOCK
from bitsweep.targets.cpu_features import TILE_REQUEST

ROWS, ROW_BYTES = 16, 64
_LANES = 16
_SUMS, _ACTIVATIONS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
"""The eight registers. With two by two tiles of sums, each load serves two multiplications."""

_PERMISSION = """
@bitsweep_has_tiles = internal global i32 0
@bitsweep_modelled_tiles = extern_weak global i8
declare i64 @syscall(i64, ...)

define i32 @bitsweep_allow_tiles() {{
  %known = load atomic i32, ptr @bitsweep_has_tiles acquire, align 4
  %was_allowed = icmp ne i32 %known, 0
  br i1 %was_allowed, label %allowed, label %ask
ask:
  %status = call i64 (i64, ...) @syscall(i64 {}, i64 {}, i64 {})
  %is_granted = icmp eq i64 %status, 0
  %is_modelled = icmp ne ptr @bitsweep_modelled_tiles, null
  %either = or i1 %is_granted, %is_modelled
  %answer = zext i1 %either to i32
  store atomic i32 %answer, ptr @bitsweep_has_tiles release, align 4
  ret i32 %answer
allowed:
  ret i32 1
}}
""".format(*TILE_REQUEST)
_REFUSED = (
    "Linux does not let this process use AMX. That needs a CPU with it, Linux 5.16, and no "
    "sandbox that forbids arch_prctl. Otherwise compile for the target avx512-vnni"
)


def _require_permission() -> None:
    """Linux kills a process that touches a tile unasked. Its answer holds for all threads.

    Each kernel asks, so it is safe under whichever runtime calls it.
    """
    V.import_llvm(_PERMISSION)
    with T.Assert(tirx.call_extern("int32", "bitsweep_allow_tiles") != 0, _REFUSED, "RuntimeError"):
        pass


def _declare_for_bfloats() -> None:
    _require_permission()
    bfloat.define_rounding()


def tile_memory(count: int, dtype: str) -> Buffer:
    """TVM sees only the first element of a tile, and must not shrink the buffer to what it sees."""
    return T.decl_buffer((count,), dtype, data=T.alloc_buffer((count,), dtype).data)


def _call(name: str, *arguments: Expr | int) -> None:
    """A number names a tile register."""
    given = (tirx.const(x, "int8") if isinstance(x, int) else x for x in arguments)
    T.evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *given))


def _move(name: str, tile: int, buffer: Buffer, start: V.Index, stride: V.Index) -> None:
    """Loads or stores a tile, whose rows are `stride` elements apart."""
    stride_bytes = T.Cast("int64", stride) * np.dtype(str(buffer.dtype)).itemsize
    _call(name, tile, tirx.address_of(buffer[start]), stride_bytes)


@dataclass(frozen=True)
class MatrixUnit(Microkernel):
    """One `instruction` takes `steps` of a run at once, so a run has a multiple of those.

    A row's activations are neighbours. The `streamed` operand is not kept in the first cache.
    With a `column_stride`, the weights of a step's vectors lie so far apart.
    """

    instruction: str
    element: str
    accumulator: str
    steps: int = ROWS
    streamed: Literal["activations", "weights"] | None = None
    column_stride: int = 0

    gathers_rows = False

    @property
    def inputs(self) -> int:
        """What one instruction takes of each row."""
        return self.steps * self.depth

    def tile_rows(self, vectors: int, registers: int) -> Iterable[int]:
        return (2 * ROWS, ROWS) if vectors <= len(_WEIGHTS) else ()

    def step_time(self, rows: int, vectors: int) -> float:
        high = rows // ROWS
        busy = max(costs.MATRIX_PRODUCT * high * vectors, costs.MATRIX_LOAD * (high + vectors))
        return busy / self.steps

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Around a task's products. The shapes are a thread's, and other libraries change them."""
        shapes = np.zeros(64, np.uint8)
        row_bytes, rows = shapes[16:32].view(np.uint16), shapes[48:56]
        shapes[0], row_bytes[:], rows[:] = 1, ROW_BYTES, ROWS
        row_bytes[list(_ACTIVATIONS)] = ROW_BYTES * self.steps // ROWS
        rows[list(_WEIGHTS)] = self.steps
        stored = T.alloc_buffer((len(shapes),), "uint8")
        V.store(stored, 0, V.join([tirx.const(int(byte), "uint8") for byte in shapes]))
        _call("ldtilecfg", tirx.address_of(stored[0]))
        yield
        # Linux saves 8 KB at each switch of a thread that holds tiles.
        _call("tilerelease")

    def multiply(
        self, starts: Sequence[Sequence[Expr]], x: Buffer, w: Buffer, runs: Iterable[Run]
    ) -> Tile:
        rows, vectors = len(starts), len(starts[0])
        sums = tile_memory(rows * vectors * self.lanes, self.accumulator)
        self.multiply_into(sums, rows, vectors, x, w, runs)
        return [self.row_of(sums, row, row_starts) for row, row_starts in enumerate(starts)]

    def multiply_into(
        self, sums: Buffer, rows: int, vectors: int, x: Buffer, w: Buffer, runs: Iterable[Run]
    ) -> None:
        """Leaves the sums in memory, which it does not touch before it has read all `runs`."""
        places = list(product(range(rows // ROWS), range(vectors)))
        for i, j in places:
            _call("tilezero", _SUMS[i][j])
        for run in runs:
            with T.serial(run.steps // self.steps) as index:
                self._step(places, x, w, run, index * self.steps)
        for i, j in places:
            first = (i * ROWS * vectors + j) * self.lanes
            _move("tilestored64", _SUMS[i][j], sums, first, vectors * self.lanes)

    def row_of(self, sums: Buffer, row: V.Index, starts: Sequence[Expr]) -> list[V.Register]:
        """Of the sums that `multiply_into` left."""
        first = row * len(starts) * self.lanes
        return [
            V.Register(V.load(sums, first + vector * self.lanes, self.lanes) + start)
            for vector, start in enumerate(starts)
        ]

    def _step(
        self, places: list[tuple[int, int]], x: Buffer, w: Buffer, run: Run, step: V.Index
    ) -> None:
        (rows, weights), (_, next_weights) = run.offsets(step), run.offsets(step + 1)
        load_x, load_w = (
            "tileloaddt164" if operand == self.streamed else "tileloadd64"
            for operand in ("activations", "weights")
        )
        # Tiles are not renamed, so each is loaded as late as it can be, when its last use is over.
        for i, j in places:
            if j == 0:
                _move(load_x, _ACTIVATIONS[i], x, rows[i * ROWS], rows[1] - rows[0])
            if i == 0:
                first = weights + j * (self.column_stride or self.lanes * self.depth)
                _move(load_w, _WEIGHTS[j], w, first, next_weights - weights)
            _call(self.instruction, _SUMS[i][j], _ACTIVATIONS[i], _WEIGHTS[j])


def byte_tiles(_isa: InstructionSet) -> MatrixUnit:
    return MatrixUnit(
        "int8 tiles",
        _LANES,
        depth=4,
        instruction="tdpbusd",
        element="uint8",
        accumulator="int32",
        kind="int8",
        own_peak="int8 tiles",
        declare=_require_permission,
    )


def code_tiles(isa: InstructionSet) -> MatrixUnit:
    """For one block of activations that are signed bytes, and weights' unsigned codes."""
    unit = byte_tiles(isa)
    return replace(
        unit, instruction="tdpbsud", element="int8", steps=ACTIVATION_BLOCK // unit.depth
    )


def bfloat_tiles(_isa: InstructionSet) -> MatrixUnit:
    return MatrixUnit(
        "bfloat16 tiles",
        _LANES,
        depth=2,
        instruction="tdpbf16ps",
        element="uint16",
        accumulator="float32",
        kind="bf16",
        own_peak="bf16 tiles",
        declare=_declare_for_bfloats,
    )
