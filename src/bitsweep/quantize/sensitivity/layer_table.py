"""layers.csv: the width and the noise of every layer and of every other rounded tensor."""

from collections import defaultdict
from collections.abc import Mapping
from math import log10, prod
from pathlib import Path

from bitsweep.graph.reading import GraphIndex
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.sensitivity.noise_sources import Lookup, NoiseSource, known_as, noise_sources
from bitsweep.quantize.sensitivity.tracing import Noise
from bitsweep.quantize.state import Plan, Widths
from bitsweep.support.tables import write_table

_FLOAT_BITS = 32
_COLUMNS = (
    *("layer", "operator", "weights", "weight_bits", "activation_bits"),
    *("snr_db", "output_snr_db", "sensitivity", "inputs", "known_as", "traced_with"),
    *("tensors", "activation_scales", "spared_snr_db"),
)


def write_layer_table(
    plan: Plan,
    widths: Widths,
    noises: Mapping[str, Noise],
    path: Path,
    spared: Mapping[str, float] | None = None,
) -> None:
    """The layers come first. `spared` has the noise that those left in float would have made."""
    stored, constants = plan.activations(widths), GraphIndex(plan.model.graph).constants
    sharing: dict[str | None, list[str]] = defaultdict(list)
    for name in stored:
        sharing[plan.placement.ranges[name]].append(name)

    def widths_of(source: NoiseSource, bits: int | None) -> list[object]:
        if isinstance(source, Lookup):
            own = plan.table_width(source.name, widths).weights or _FLOAT_BITS
            return ["Gather", prod(constants[source.table].dims), own, _FLOAT_BITS]
        if not isinstance(source, Layer):
            return [source.operators, 0, None, bits or _FLOAT_BITS]
        width = widths[source.name]
        bits = bits or plan.dynamic_bits(source, width) or _FLOAT_BITS
        return [source.node.op_type, source.size, width.weights or _FLOAT_BITS, bits]

    rows, total = [], sum(noise.at_output for noise in noises.values())
    sources = {**{layer.name: layer for layer in plan.layers}, **noise_sources(plan)}
    labels = known_as(plan, sources)
    for key, source in sources.items():
        tensor = source.source if isinstance(source, Layer) else source.name
        noise, how = noises[key], None if isinstance(source, Lookup) else stored.get(tensor)
        rows.append(
            [
                source.name,
                *widths_of(source, how.bits if how else None),
                *map(_decibels, (noise.own, noise.at_output)),
                100 * noise.at_output / total if total else None,
                *(noise.inputs or None, labels[key], noise.traced_with),
                how and " ".join(sharing[plan.placement.ranges[tensor]]),
                how and (1 if how.gain is None else how.gain.size),
                _decibels((spared or {}).get(key, 0)),
            ]
        )
    write_table(path, _COLUMNS, rows)


def _decibels(ratio: float) -> float | None:
    return -10 * log10(ratio) if ratio > 0 else None
