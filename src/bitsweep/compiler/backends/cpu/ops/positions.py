"""The check of a language model's tokens, before its first layer."""

from tvm import tirx
from tvm.tirx.script import builder as T

from bitsweep.compiler.backends import vectors as V
from bitsweep.results.decoder import Decoder


def checked_positions(decoder: Decoder) -> tirx.PrimFunc:
    """Stops before anything is read out of bounds. With one row of positions, all share it."""
    batch, length, given, rows = (
        tirx.Var(name, "int64") for name in ("batch", "length", "given", "rows")
    )
    too_many = f"the model takes from 1 to {decoder.positions} tokens in all"
    unmatched = "each row of tokens needs one position that is not negative, and no more"
    with V.prim_func() as builder:
        tokens = T.arg("tokens", T.Buffer((batch, length), "int64"))
        first = T.arg("first", T.Buffer((given,), "int64"))
        checked = T.arg("checked", T.Buffer((batch, length), "int64"))
        positions = T.arg("positions", T.Buffer((rows, length), "int64"))
        sequences = T.arg("sequences", T.Buffer((rows,), "int64"))
        with V.body():
            found = V.Register(T.int64(0))
            with T.serial(given) as sequence, V.when(first[sequence] >= 0):
                V.require(found.get() < rows, unmatched)
                fits = tirx.all(length > 0, first[sequence] <= decoder.positions - length)
                V.require(fits, too_many)
                T.buffer_store(sequences, sequence, [found.get()])
                with T.serial(length) as token:
                    T.buffer_store(positions, first[sequence] + token, [found.get(), token])
                found.set(found.get() + 1)
            V.require(found.get() == rows, unmatched)
            with T.serial(batch) as row, T.serial(length) as token:
                is_known = tirx.all(
                    tokens[row, token] >= 0, tokens[row, token] < decoder.vocabulary
                )
                V.require(is_known, f"a token must be below {decoder.vocabulary}")
                T.buffer_store(checked, tokens[row, token], [row, token])
    return builder.get()
