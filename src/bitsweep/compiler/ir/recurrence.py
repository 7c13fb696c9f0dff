"""The loop of an LSTM, GRU or RNN over its steps, as a call until its kernel is generated."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from tvm.ir import Call, Expr

from bitsweep.compiler.ir.plain import Description, PlainOperator, Shapes

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


@dataclass(frozen=True)
class Recurrence(PlainOperator):
    """One direction. It takes every step's terms from the inputs as [step][row][gate][hidden], the
    first states as [hidden or cell][row][hidden], the weights as [gate][hidden][hidden], and a
    bias that a GRU's reset gate multiplies. The gates are in ONNX's order.

    Its result has the hidden state of each step, then the first one, and then two cells that take
    turns.
    """

    kind: Literal["LSTM", "GRU", "RNN"]
    steps: int
    rows: int
    hidden: int
    backwards: bool

    weight_tensors = 2

    @property
    def gates(self) -> int:
        return GATES[self.kind]

    @property
    def result_shape(self) -> tuple[int, int, int]:
        return self.steps + 3, self.rows, self.hidden

    @property
    def last_cell(self) -> int:
        return self.steps + 1 + self.steps % 2

    def description(self) -> Description:
        return Description(
            label=f"{self.kind.lower()}_{self.hidden}_{self.steps}x{self.rows}",
            subject=f"the steps of an {self.kind}",
            method=f"a loop over {self.steps} steps",
            reason="a recurrent layer in float32",
        )

    def activation_bytes(self, shapes: Shapes) -> int:
        return 4 * sum(map(prod, (*shapes, self.result_shape)))

    def multiply_adds(self, shapes: Shapes) -> int:
        return self.steps * self.rows * self.gates * self.hidden**2

    def call(self, terms: Expr, states: Expr, weights: Expr, bias: Expr) -> Call:
        return self._call([terms, states, weights, bias], self.result_shape)
