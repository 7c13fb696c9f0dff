"""The layers and tensors that do not take their precision's widths: by name, or for their noise."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np

from bitsweep.quantize.layers import Layer
from bitsweep.quantize.noise_sources import Lookup, NoiseSource, known_as, noise_sources
from bitsweep.quantize.plan import FLOAT, Plan, Width
from bitsweep.quantize.sensitivity import Noise
from bitsweep.quantize.settings import Precision
from bitsweep.support.errors import BitsweepError

_OUTLIER = 30
"""Times the median noise. Where all are noisy, the width is at fault and no single layer."""
_FLOAT_SHARE = 0.1
"""Of the multiply-adds. More in float is for the user to decide."""


def pinned_widths(plan: Plan) -> dict[str, Width]:
    """From the precision's `layers`. Later patterns win."""
    sources = noise_sources(plan) if plan.precision.layers else {}
    labels = known_as(plan, sources)
    names = {key: _names(source, labels[key]) for key, source in sources.items()}
    pinned: dict[str, Width] = {}
    for pattern, own in plan.precision.layers.items():
        keys = [key for key in sources if any(fnmatchcase(name, pattern) for name in names[key])]
        if not keys:
            raise _no_match(pattern, list(labels.values()))
        pinned |= {key: _width(sources[key], own, pattern) for key in keys}
    return pinned


def _names(source: NoiseSource, label: str) -> list[str]:
    if isinstance(source, Lookup):
        return [source.name, label, source.table]
    return [source.name, label]


def _width(source: NoiseSource, own: Precision, pattern: str) -> Width:
    if not own.weights or (isinstance(source, Lookup) and not own.embeddings):
        return FLOAT
    return Width(own.weights.bits, own.activations.bits if own.activations else None, pattern)


def _no_match(pattern: str, names: list[str]) -> BitsweepError:
    nearest = ", ".join(map(repr, get_close_matches(pattern, names, cutoff=0)))
    return BitsweepError(
        f"layers: {pattern!r} matches no layer of this model. A pattern is a shell wildcard for a "
        f"whole name in the column `layer` or `known_as` of layers.csv, such as {nearest}."
    )


def too_noisy(plan: Plan, noises: Mapping[str, Noise], pinned: Collection[str]) -> dict[str, float]:
    """Those to leave in float, with the noise that each would make at the outputs."""
    if (decibels := plan.precision.float_below_db) is None:
        return {}
    made = [noise.at_output for noise in noises.values() if noise.at_output] or [0]
    bound = max(10 ** (-decibels / 10), _OUTLIER * float(np.median(made)))
    budget = _FLOAT_SHARE * sum(noise.multiply_adds for noise in noises.values())
    sources, ranges = noise_sources(plan), plan.placement.ranges
    spared: dict[str, float] = {}
    widened: set[Layer] = set()
    for key in sorted(noises, key=lambda key: -noises[key].at_output):
        source = sources[key]
        if noises[key].at_output <= bound or key in pinned or isinstance(source, Lookup):
            continue
        tensor = source.source if isinstance(source, Layer) else source.name
        # Every layer that reads the tensor then multiplies in float.
        readers = {a for a in plan.layers if tensor in (a.source, ranges.get(a.source))}
        if sum(noises[layer.name].multiply_adds for layer in widened | readers) <= budget:
            spared[key], widened = noises[key].at_output, widened | readers
    return spared
