"""The values of `weights.rounding`."""

from bitsweep.quantize.methods.gptq import Gptq
from bitsweep.quantize.methods.nearest import Nearest

QRONOS, RECONSTRUCTED = "qronos", "reconstructed"
METHODS: dict[str, type[Nearest]] = {
    "nearest": Nearest,
    "gptq": Gptq,
    QRONOS: Gptq,
    RECONSTRUCTED: Gptq,
}
"""Qronos corrects the weights and then rounds them by GPTQ. Reconstruction starts from GPTQ."""
