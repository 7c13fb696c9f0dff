"""The values of `weights.rounding`."""

from bitsweep.quantize.methods.gptq import Gptq
from bitsweep.quantize.methods.nearest import Nearest

METHODS: dict[str, type[Nearest]] = {"nearest": Nearest, "gptq": Gptq, "compensated": Gptq}
"""`compensated` is GPTQ's name in the first release."""
