"""The values of `weights.rounding`."""

from bitsweep.quantize.methods.gptq import Gptq
from bitsweep.quantize.methods.nearest import Nearest

RECONSTRUCTED = "reconstructed"
METHODS: dict[str, type[Nearest]] = {
    "nearest": Nearest,
    "gptq": Gptq,
    RECONSTRUCTED: Gptq,
}
"""Reconstruction starts from GPTQ."""
