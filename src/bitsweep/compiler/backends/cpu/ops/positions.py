"""The check of a language model's tokens, before its first layer."""

from tvm import tirx
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.results.decoder import Decoder


def checked_positions(decoder: Decoder) -> tirx.PrimFunc:
    """Gives the tokens and their positions, or stops before anything is read out of bounds."""
    batch, rows = tirx.Var("batch", "int64"), tirx.Var("rows", "int64")
    with V.prim_func() as builder:
        tokens = T.arg("tokens", T.Buffer((batch, rows), "int64"))
        first = T.arg("first", T.Buffer((1,), "int64"))
        checked = T.arg("checked", T.Buffer((batch, rows), "int64"))
        positions = T.arg("positions", T.Buffer((1, rows), "int64"))
        with V.body():
            fits = tirx.all(rows > 0, first[0] >= 0, first[0] <= decoder.positions - rows)
            V.require(fits, f"the model takes from 1 to {decoder.positions} tokens in all")
            with T.serial(batch) as text, T.serial(rows) as row:
                is_known = tirx.all(tokens[text, row] >= 0, tokens[text, row] < decoder.vocabulary)
                V.require(is_known, f"a token must be below {decoder.vocabulary}")
                T.buffer_store(checked, tokens[text, row], [text, row])
                T.buffer_store(positions, first[0] + row, [0, row])
    return builder.get()
