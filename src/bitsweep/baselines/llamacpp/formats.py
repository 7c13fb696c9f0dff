"""Which of llama.cpp's formats stands against a precision."""

from bitsweep.quantize.settings import Precision
from bitsweep.results.gguf import GgufFormat


def nearest_format(precision: Precision) -> GgufFormat:
    """The one that is nearest in bytes."""
    weights = precision.weights
    if not weights:
        return GgufFormat("F32")
    if weights.bits > 8:
        return GgufFormat("BF16" if weights.format == "bfloat" else "F16")
    if weights.bits > 4:
        return GgufFormat("Q8_0")
    return GgufFormat("Q4_0", bool(precision.first_and_last_bits) or not precision.embeddings)
