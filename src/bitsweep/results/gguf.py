"""The format of llama.cpp's file, and how it was made: llamacpp.json."""

from typing import NamedTuple

from bitsweep.results.record import Result


class GgufFormat(NamedTuple):
    """`kind` is llama.cpp's name for a type. With `has_wide_edges`, the embedding and the head get
    Q8_0 and llama.cpp may widen other tensors. Without, every tensor gets the type itself.
    """

    kind: str
    has_wide_edges: bool = False

    @property
    def takes_importance(self) -> bool:
        """llama.cpp ignores an importance matrix for the wider types."""
        return self.kind in ("Q4_0", "IQ4_NL")


class GgufConversion(Result):
    """`importance_tokens` counts the tokens that gave the importance matrix."""

    kind: str
    has_wide_edges: bool
    importance_tokens: int = 0

    @property
    def note(self) -> str:
        if not self.importance_tokens:
            return f"is llama.cpp's {self.kind}"
        tensors = "and a Q8_0 embedding and head" if self.has_wide_edges else "in every tensor"
        return (
            f"is llama.cpp's {self.kind} {tensors}, to match this precision's size, with an "
            f"importance matrix from {self.importance_tokens:,} calibration tokens"
        )
