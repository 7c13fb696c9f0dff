"""Marks the functions that check values before a kernel indexes or divides by them."""

from tvm import tirx

MESSAGE, NUMBER = "bitsweep.guard_message", "bitsweep.guard_number"
FAULT_WORDS = 4
"""A GPU's guard writes its number, the value and the two bounds to its last argument."""


def message_of(function: object) -> str | None:
    """A guard's error, as a printf format for the value and the bounds. None for the others."""
    if isinstance(function, tirx.PrimFunc) and MESSAGE in function.attrs:
        return str(function.attrs[MESSAGE])
    return None


def fault_of(function: tirx.PrimFunc) -> tuple[int, str] | None:
    """The number and the message of a GPU's guard."""
    message = message_of(function)
    return (int(function.attrs[NUMBER]), message) if message else None
