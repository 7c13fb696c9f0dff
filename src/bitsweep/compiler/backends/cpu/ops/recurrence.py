"""The steps of an LSTM, GRU or RNN, in one kernel.

A step reads all the recurrent weights for a few rows, so its time is that of the cache that holds
them. Each thread keeps its own hidden units, and reads them in the opposite order at every step:
it then starts with those that its cache still has.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.addressing import flat, share, tile_start
from bitsweep.compiler.backends.algorithm import (
    Algorithm,
    Constants,
    KernelData,
    Multiplier,
    Ranked,
    Signature,
)
from bitsweep.compiler.backends.cpu.activations import ActivationFunctions
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import floats
from bitsweep.compiler.ir.kernel import Choice
from bitsweep.compiler.ir.layout import USUAL_BLOCK
from bitsweep.compiler.ir.plain import PlainKernel
from bitsweep.compiler.ir.recurrence import Recurrence

_MOST_ROWS = 3
"""With four gates, their sums and inputs fill 16 registers."""
_AHEAD = 512
"""So many weights ahead are asked for."""
_LINE = 16


@dataclass(frozen=True)
class StepTiles(Choice):
    """A register tile has so many `rows`, and the hidden units are cut into `parts` for threads."""

    rows: int
    parts: int

    def details(self) -> list[str]:
        return [f"tile {self.rows}x1", f"{self.parts} parts"]


class StepLoop(Algorithm[InstructionSet, PlainKernel[Recurrence], StepTiles]):
    operator = Recurrence
    choice_type = StepTiles

    @property
    def _lanes(self) -> int:
        return min(self.machine.lanes, USUAL_BLOCK)

    def multiplier(self, kernel: PlainKernel[Recurrence]) -> Multiplier:
        return floats(self.machine)

    def choices(self, kernel: PlainKernel[Recurrence]) -> Iterator[Ranked[StepTiles]]:
        """By the weights that each thread reads in a step."""
        most_parts = min(self.threads, kernel.op.hidden // self._lanes)
        for rows in range(1, min(kernel.op.rows, _MOST_ROWS) + 1):
            for parts in {1, most_parts}:
                yield 1 / (rows * parts), StepTiles(self.name, rows, parts)

    def constants(
        self, kernel: PlainKernel[Recurrence], choice: StepTiles, data: KernelData
    ) -> Constants:
        """The weights are [vector of hidden units][input][gate][lane]."""
        weights, bias = data.weights
        gates, _, inputs = weights.shape
        by_vector = weights.reshape(gates, -1, self._lanes, inputs).transpose(1, 3, 0, 2)
        return {"weights": by_vector.ravel(), "bias": bias}

    def function(
        self, signature: Signature[PlainKernel[Recurrence]], choice: StepTiles
    ) -> tirx.PrimFunc:
        return _function(signature.kernel.op, choice, self._lanes)


def _function(loop: Recurrence, choice: StepTiles, lanes: int) -> tirx.PrimFunc:
    steps, rows, hidden, gates = loop.steps, loop.rows, loop.hidden, loop.gates
    state, height, vectors = rows * hidden, choice.rows, hidden // lanes
    shapes = {"terms": (steps, rows, gates * hidden), "states": (2, rows, hidden)}
    with V.prim_func() as builder:
        given = {name: T.arg(name, T.Buffer(shape, "float32")) for name, shape in shapes.items()}
        weights = V.argument("weights", gates * hidden**2, "float32")
        bias = V.argument("bias", hidden, "float32")
        result = T.arg("out", T.Buffer(loop.result_shape, "float32"))
        with V.body():
            terms, states = (flat(given[name], shapes[name], "float32") for name in shapes)
            out = flat(result, loop.result_shape, "float32")
            with T.serial(3) as part, T.serial(state // lanes) as at:
                first = V.load(states, tirx.min(part, 1) * state + at * lanes, lanes)
                V.store(out, (steps + part) * state + at * lanes, first)

            def advance(step: Expr, vector: Expr, first_row: V.Index) -> None:
                time = steps - 1 - step if loop.backwards else step
                before = time + 1 if loop.backwards else tirx.Select(step == 0, steps, time - 1)
                last = T.Bind(before * state + first_row * hidden)
                zero = V.splat(0, "float32", lanes)
                sums = [[V.Register(zero) for _ in range(gates)] for _ in range(height)]
                with T.serial(hidden) as unit:
                    start = T.Bind((vector * hidden + unit) * gates * lanes)
                    for ahead in range(_AHEAD, _AHEAD + gates * lanes, _LINE):
                        V.prefetch(weights, start + ahead)
                    for gate in range(gates):
                        weight = V.held(V.load(weights, start + gate * lanes, lanes))
                        for row, gate_sums in enumerate(sums):
                            source = tirx.Broadcast(out[last + row * hidden + unit], lanes)
                            gate_sums[gate].set(gate_sums[gate].get() + source * weight)
                for row, gate_sums in enumerate(sums):
                    place = (first_row + row) * hidden + vector * lanes
                    term = (time * rows + first_row + row) * gates * hidden + vector * lanes
                    cell, next_cell = ((steps + 1 + (step + i) % 2) * state + place for i in (0, 1))
                    kept = before * state + place if loop.kind == "GRU" else cell
                    value, *cells = _next_state(
                        loop,
                        [V.load(terms, term + gate * hidden, lanes) for gate in range(gates)],
                        [total.get() for total in gate_sums],
                        V.load(out, kept, lanes),
                        V.load(bias, vector * lanes, lanes),
                    )
                    V.store(out, time * state + place, value)
                    for new_cell in cells:
                        V.store(out, next_cell, new_cell)

            parts = choice.parts
            with T.serial(steps) as step, V.tasks(parts, rows * gates * hidden * vectors) as part:
                first, end = share(vectors, part, parts)
                with T.serial(end - first) as turn, T.serial(-(-rows // height)) as tile:
                    vector = T.Bind(tirx.Select(step % 2 == 0, first + turn, end - 1 - turn))
                    advance(step, vector, tile_start(tile, height, rows))
    return builder.get()


def _next_state(
    loop: Recurrence, terms: Sequence[Expr], sums: Sequence[Expr], kept: Expr, bias: Expr
) -> list[Expr]:
    """The hidden state, and an LSTM's cell. `kept` is its last cell, or a GRU's last state."""
    functions = ActivationFunctions(V.lanes_of(kept))

    def tanh(x: Expr) -> Expr:
        return functions.tanh(V.held(x))

    def gate(index: int) -> Expr:
        return V.held(functions.sigmoid(V.held(terms[index] + sums[index])))

    if loop.kind == "RNN":
        return [tanh(terms[0] + sums[0])]
    if loop.kind == "GRU":
        new = V.held(tanh(terms[2] + gate(1) * (sums[2] + bias)))
        return [new + gate(0) * (kept - new)]
    cell = V.held(gate(2) * kept + gate(0) * tanh(terms[3] + sums[3]))
    return [gate(1) * tanh(cell), cell]
