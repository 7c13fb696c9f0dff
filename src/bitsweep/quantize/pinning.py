"""The layers and tensors that a precision's `layers` give another precision."""

from difflib import get_close_matches
from fnmatch import fnmatchcase

from bitsweep.quantize.sensitivity.noise_sources import Lookup, NoiseSource, known_as, noise_sources
from bitsweep.quantize.settings import Precision
from bitsweep.quantize.state import FLOAT, Plan, Width
from bitsweep.support.errors import BitsweepError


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
