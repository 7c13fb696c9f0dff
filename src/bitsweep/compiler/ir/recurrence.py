"""The loop of an LSTM, GRU or RNN over its steps, as a call until its kernel is generated."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from pydantic import TypeAdapter
from tvm import relax
from tvm.ir import Call, Expr

from bitsweep.compiler.ir.calls import described_call, is_described_call
from bitsweep.compiler.ir.plain import PlainOperator, Shapes

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_NAME = "recurrence"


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

    @property
    def gates(self) -> int:
        return GATES[self.kind]

    @property
    def result_shape(self) -> tuple[int, int, int]:
        return self.steps + 3, self.rows, self.hidden

    @property
    def last_cell(self) -> int:
        return self.steps + 1 + self.steps % 2

    @property
    def label(self) -> str:
        return f"{self.kind.lower()}_{self.hidden}_{self.steps}x{self.rows}"

    @property
    def subject(self) -> str:
        return f"the steps of an {self.kind}"

    @property
    def method(self) -> str:
        return f"a loop over {self.steps} steps"

    @property
    def reason(self) -> str:
        return "a recurrent layer in float32"

    @property
    def weight_tensors(self) -> int:
        return 2

    def activation_bytes(self, shapes: Shapes) -> int:
        return 4 * sum(map(prod, (*shapes, self.result_shape)))

    def multiply_adds(self, shapes: Shapes) -> int:
        return self.steps * self.rows * self.gates * self.hidden**2

    def call(self, terms: Expr, states: Expr, weights: Expr, bias: Expr) -> Call:
        result = relax.TensorType(self.result_shape, "float32")
        return described_call(_NAME, [terms, states, weights, bias], _JSON.dump_json(self), result)

    @staticmethod
    def match(value: Expr) -> "tuple[Recurrence, list[Expr]] | None":
        if not is_described_call(value, _NAME):
            return None
        _, *arguments, header = value.args
        return _JSON.validate_json(header.value), arguments


_JSON = TypeAdapter(Recurrence)
