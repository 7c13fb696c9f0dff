"""The roundings that `float_below_db` leaves out for their noise."""

from collections.abc import Collection, Mapping

import numpy as np

from bitsweep.quantize.layers import Layer
from bitsweep.quantize.sensitivity.noise_sources import Lookup, noise_sources
from bitsweep.quantize.sensitivity.tracing import Noise
from bitsweep.quantize.state import QuantizerState

_OUTLIER = 30
"""Times the median noise. Where all are noisy, the width is at fault and no single layer."""
_FLOAT_SHARE = 0.1
"""Of the multiply-adds. More in float is for the user to decide."""


def too_noisy(
    state: QuantizerState, noises: Mapping[str, Noise], pinned: Collection[str]
) -> dict[str, float]:
    """Those to leave in float, with the noise that each would make at the outputs."""
    if (decibels := state.precision.float_below_db) is None:
        return {}
    made = [noise.at_output for noise in noises.values() if noise.at_output] or [0]
    bound = max(10 ** (-decibels / 10), _OUTLIER * float(np.median(made)))
    budget = _FLOAT_SHARE * sum(noise.multiply_adds for noise in noises.values())
    sources, ranges = noise_sources(state), state.placement.ranges
    spared: dict[str, float] = {}
    widened: set[Layer] = set()
    for key in sorted(noises, key=lambda key: -noises[key].at_output):
        source = sources[key]
        if noises[key].at_output <= bound or key in pinned or isinstance(source, Lookup):
            continue
        tensor = source.source if isinstance(source, Layer) else source.name
        # Every layer that reads the tensor then multiplies in float.
        readers = {a for a in state.layers if tensor in (a.source, ranges.get(a.source))}
        if sum(noises[layer.name].multiply_adds for layer in widened | readers) <= budget:
            spared[key], widened = noises[key].at_output, widened | readers
    return spared
