"""Writes the rounding of attention's probabilities into the graph."""

from collections.abc import Collection

import numpy as np
import onnx

from bitsweep.formats import PROBABILITY_STEPS
from bitsweep.graph.rewriting import Match, Replacement, rewrite


def round_probabilities(model: onnx.ModelProto, names: Collection[str]) -> onnx.ModelProto:
    """The largest of each row takes all the steps.

    With one scale for the tensor, a row that attends to hundreds of keys would round to zeros.
    """

    def rounded(op: Match) -> Replacement:
        if op.name not in names:
            return None
        (exact,) = op.again(op.inputs[0])
        largest = op("ReduceMax", exact, [-1], keepdims=1)
        step = op("Div", largest, np.float32(PROBABILITY_STEPS), name=f"{op.name}_scale")
        return op("Mul", op("Round", op("Div", exact, step)), step, name=f"{op.name}_rounded")

    return rewrite(model, {"Softmax": rounded})
