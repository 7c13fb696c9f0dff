"""layers.csv: the width and the noise of every layer and of every other rounded tensor."""

from collections import defaultdict
from collections.abc import Mapping
from math import log10, prod
from pathlib import Path

from bitsweep.graph.reading import GraphIndex
from bitsweep.quantize.bit_config import BitConfigs
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.sensitivity.noise_sources import Lookup, NoiseSource, known_as, noise_sources
from bitsweep.quantize.sensitivity.tracing import Noise
from bitsweep.quantize.state import QuantizerState
from bitsweep.support.tables import write_table

_FLOAT_BITS = 32
_COLUMNS = (
    *("layer", "operator", "weights", "weight_bits", "activation_bits"),
    *("snr_db", "output_snr_db", "sensitivity", "inputs", "known_as", "traced_with"),
    *("tensors", "activation_scales", "spared_snr_db"),
)


def write_layer_table(
    state: QuantizerState,
    configs: BitConfigs,
    noises: Mapping[str, Noise],
    path: Path,
    spared: Mapping[str, float] | None = None,
) -> None:
    """The layers come first. `spared` has the noise that those left in float would have made."""
    stored, constants = state.activations(configs), GraphIndex(state.model.graph).constants
    sharing: dict[str | None, list[str]] = defaultdict(list)
    for name in stored:
        sharing[state.placement.ranges[name]].append(name)

    def bits_of(source: NoiseSource, bits: int | None) -> list[object]:
        if isinstance(source, Lookup):
            weight_bits = state.table_config(source.name, configs).weights or _FLOAT_BITS
            return ["Gather", prod(constants[source.table].dims), weight_bits, _FLOAT_BITS]
        if not isinstance(source, Layer):
            return [source.operators, 0, None, bits or _FLOAT_BITS]
        config = configs[source.name]
        bits = bits or state.dynamic_bits(source, config) or _FLOAT_BITS
        return [source.node.op_type, source.size, config.weights or _FLOAT_BITS, bits]

    rows, total = [], sum(noise.at_output for noise in noises.values())
    sources = {**{layer.name: layer for layer in state.layers}, **noise_sources(state)}
    labels = known_as(state, sources)
    for key, source in sources.items():
        tensor = source.source if isinstance(source, Layer) else source.name
        noise, how = noises[key], None if isinstance(source, Lookup) else stored.get(tensor)
        rows.append(
            [
                source.name,
                *bits_of(source, how.bits if how else None),
                *map(_decibels, (noise.local, noise.at_output)),
                100 * noise.at_output / total if total else None,
                *(noise.inputs or None, labels[key], noise.traced_with),
                how and " ".join(sharing[state.placement.ranges[tensor]]),
                how and (1 if how.channel_scale is None else how.channel_scale.size),
                _decibels((spared or {}).get(key, 0)),
            ]
        )
    write_table(path, _COLUMNS, rows)


def _decibels(ratio: float) -> float | None:
    return -10 * log10(ratio) if ratio > 0 else None
