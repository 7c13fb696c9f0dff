"""Quantizes weights a layer at a time, so that only one layer's statistics are ever in memory.

The float model and the quantized one run side by side, node by node. Each layer is rounded for the
inputs that the quantized layers before it really give, and aims at the float layer's outputs. So it
also makes up for their errors (Zhang et al., 2025, Qronos).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.formats import ACTIVATION_BLOCK
from bitsweep.graph.node_runner import NodeRunner, last_readers
from bitsweep.graph.reading import GraphIndex, operands
from bitsweep.quantize.calibration import not_finite
from bitsweep.quantize.embeddings import lookups, quantize_embeddings, quantized_table
from bitsweep.quantize.layer_table import write_rows
from bitsweep.quantize.layer_widths import no_match
from bitsweep.quantize.layers import NO_LAYERS, Layer, layer_at, layer_nodes, layer_title
from bitsweep.quantize.methods.nearest import Nearest
from bitsweep.quantize.methods.qronos import ridge_solution
from bitsweep.quantize.methods.table import METHODS
from bitsweep.quantize.placement import first_and_last
from bitsweep.quantize.qdq import QuantizedLayer, insert_qdq
from bitsweep.quantize.settings import Precision, Weights
from bitsweep.quantize.weights import QuantizedWeights, quantize_rows
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import Progress

_BATCH = 8
_MOST_PATCHES = 4096
"""Of each batch."""
_WEIGHTS_AT_ONCE = 2**24
_FEW_INPUTS = 4
_Batches = list[np.ndarray]


@dataclass
class _Products:
    """Of the patches x that a quantized model multiplies, where the float model has x + d.

    `own` is the mean of x x', and `drift` that of d x'.
    """

    own: np.ndarray
    drift: np.ndarray
    samples: int

    @staticmethod
    def of(layer: Layer, floats: _Batches, rounded: _Batches) -> "_Products":
        exact, x = (
            np.concatenate([layer.patches(a, _MOST_PATCHES, i)[0] for i, a in enumerate(each)])
            for each in (floats, rounded)
        )
        if not np.isfinite(exact).all():
            raise not_finite(layer.source)
        exact -= x
        return _Products(x.T @ x / len(x), exact.T @ x / len(x), len(x))

    def covariance(self, centred: bool) -> np.ndarray:
        return self.own[None]

    def correction(self) -> np.ndarray:
        """Weights w become w + w times this."""
        return ridge_solution(self.own, self.drift, self.samples)


def quantize_layerwise(
    model: onnx.ModelProto, inputs: Inputs, precision: Precision, threads: int, table_path: Path
) -> onnx.ModelProto:
    quantizer = _Quantizer(model, precision, threads)
    used = (each.weights for each in (precision, *precision.layers.values()) if each.weights)
    if any(METHODS[each.rounding].needs_covariance for each in used):
        quantizer.walk([arrays for arrays, _ in inputs.batches(inputs.model.batch_near(_BATCH))])
    else:
        # One input is enough to give each layer's noise.
        quantizer.walk([next(inputs.batches())[0]])
    quantized = insert_qdq(model, quantizer.layers, {})
    tables = quantizer.tables()
    write_rows(table_path, quantizer.rows)
    return quantize_embeddings(quantized, tables) if tables else quantized


class _Quantizer:
    def __init__(self, model: onnx.ModelProto, precision: Precision, threads: int) -> None:
        self._graph, self._precision = model.graph, precision
        self._index, self._runner = GraphIndex(model.graph), NodeRunner(model, threads)
        self._nodes = {node.output[0]: node for node in layer_nodes(model.graph)}
        if not self._nodes:
            raise BitsweepError(NO_LAYERS)
        self._edges = first_and_last(model.graph, {n: x.input[0] for n, x in self._nodes.items()})
        self._names = {name: (name, layer_title(node)) for name, node in self._nodes.items()}
        self._names |= {x.output[0]: (x.output[0], x.input[0]) for x in lookups(model.graph)}
        for pattern in precision.layers:
            if not any(fnmatchcase(x, pattern) for both in self._names.values() for x in both):
                raise no_match(pattern, [title for _, title in self._names.values()])
        self.layers: dict[str, QuantizedLayer] = {}
        self._tied: dict[str, tuple[QuantizedWeights, int]] = {}
        self.rows: list[dict[str, object]] = []
        self._method: tuple[object, Nearest, np.ndarray | None] = None, Nearest(), None

    def _precision_of(self, name: str) -> Precision:
        patterns = self._precision.layers.items()
        own = [x for p, x in patterns if any(fnmatchcase(n, p) for n in self._names[name])]
        return own[-1] if own else self._precision

    def walk(self, batches: Sequence[Sequence[np.ndarray]]) -> None:
        graph, last = self._graph, list(self._nodes)[-1]
        floats = {each.name: [x[i] for x in batches] for i, each in enumerate(graph.input)}
        rounded, progress = dict(floats), Progress(len(self._nodes), "layers quantized")
        for node, done in zip(graph.node, last_readers(graph.node), strict=True):
            narrowed = {}
            if node.output[0] in self._nodes:
                layer = layer_at(self._index, node)
                narrow = self._quantize(layer, floats[layer.source], rounded[layer.source])
                progress.update(len(self.rows))
                if layer.name == last:
                    return
                narrowed = {node.input[1]: layer.as_stored(narrow.real())} if narrow else {}
            exact = self._run(node, floats, {}, len(batches))
            is_same = not narrowed and all(floats.get(x) is rounded.get(x) for x in operands(node))
            rounded |= exact if is_same else self._run(node, rounded, narrowed, len(batches))
            floats |= exact
            for name in done:
                floats.pop(name, None), rounded.pop(name, None)

    def _run(
        self,
        node: onnx.NodeProto,
        values: dict[str, _Batches],
        narrowed: dict[str, np.ndarray],
        count: int,
    ) -> dict[str, _Batches]:
        given = [
            values.get(name)
            or [
                np.ascontiguousarray(narrowed[name])
                if name in narrowed
                else self._index.array(name)
            ]
            * count
            for name in operands(node)
        ]
        results = [self._runner(node, [each[i] for each in given]) for i in range(count)]
        return {x: [each[i] for each in results] for i, x in enumerate(filter(None, node.output))}

    def _quantize(
        self, layer: Layer, floats: _Batches, rounded: _Batches
    ) -> QuantizedWeights | None:
        own, inputs = self._precision_of(layer.name), layer.rows.shape[2]
        row: dict[str, object] = {
            "layer": layer.name,
            "operator": layer.node.op_type,
            "known_as": layer.known_as,
        }
        row |= {"weights": layer.rows.size, "weight_bits": 32, "activation_bits": 32}
        self.rows.append(row)
        if not (how := own.weights):
            return None
        is_plain = layer.groups == 1 and layer.has_patches and inputs > _FEW_INPUTS
        bits = max(how.bits, (own.first_and_last_bits or 0) * (layer.name in self._edges))
        changes = {
            "bits": bits,
            "pair_limit": False,
            "group_size": (is_plain and how.group_size) or None,
        }
        how = how.model_copy(update=changes | {"signed_scales": is_plain and how.signed_scales})
        method, correction = (
            self._method_for(layer, how, floats, rounded) if is_plain else (None, None)
        )
        tables = self._tables_that_are(layer)
        parts, step = [], max(_WEIGHTS_AT_ONCE // layer.rows[0].size, 1)
        for first in range(0, len(layer.rows), step) if how.per_channel else [0]:
            rows = layer.rows[first : first + step] if how.per_channel else layer.rows
            if correction is not None and not tables:
                rows = rows + (rows.reshape(len(rows), -1) @ correction).reshape(rows.shape)
            parts.append(quantize_rows(rows, 0, how, method))
        narrow = QuantizedWeights.joined(parts)
        self._tied |= dict.fromkeys(tables, (narrow, bits))
        in_blocks = own.rounds_blocks and layer.channel_axis == -1 and not inputs % ACTIVATION_BLOCK
        self.layers[layer.name] = QuantizedLayer(
            replace(layer, rows=np.broadcast_to(np.float32(0), layer.rows.shape)),
            narrow,
            None,
            block_rank=floats[0].ndim if in_blocks else 0,
        )
        row |= {"weight_bits": bits, "activation_bits": 8 if in_blocks else 32}
        if is_plain:
            row |= {"snr_db": _decibels(layer, narrow, floats[0]), "inputs": len(floats[0])}
        return narrow

    def _method_for(
        self, layer: Layer, how: Weights, floats: _Batches, rounded: _Batches
    ) -> tuple[Nearest, np.ndarray | None]:
        """Layers that multiply the same patches, as attention's three do, share it."""
        kind = METHODS[how.rounding]
        key = kind, layer.source, layer.name if layer.node.op_type != "MatMul" else ""
        if self._method[0] != key:
            self._method = None, Nearest(), None
            products = _Products.of(layer, floats, rounded) if kind.needs_covariance else None
            self._method = key, kind(products, False), products.correction() if products else None
        return self._method[1:]

    def _tables_that_are(self, layer: Layer) -> list[str]:
        """By the nodes that read them. A correction for its inputs would be wrong in those."""
        return [
            node.output[0]
            for node in lookups(self._graph)
            if self._index.constants[node.input[0]].dims == [len(layer.rows), layer.rows[0].size]
            and np.array_equal(self._index.array(node.input[0]), layer.rows[:, 0])
        ]

    def tables(self) -> dict[str, QuantizedWeights]:
        """One that is also a layer's weights is rounded as those are, so that it is stored once."""
        found = {}
        for node in lookups(self._graph):
            name, table = node.output[0], self._index.array(node.input[0])
            own, bits = self._precision_of(name), 32
            if own.weights and own.embeddings:
                shared = self._tied.get(name)
                found[name], bits = shared or (
                    quantized_table(table, own.weights),
                    own.weights.bits,
                )
            row = {"layer": name, "operator": "Gather", "known_as": node.input[0]}
            self.rows.append(
                row | {"weights": table.size, "weight_bits": bits, "activation_bits": 32}
            )
        return found


def _decibels(layer: Layer, narrow: QuantizedWeights, source: np.ndarray) -> float | None:
    """Of a sample of its outputs, from the float model's inputs."""
    outputs = np.unique(np.linspace(0, len(layer.rows) - 1, 256).astype(int))
    some = narrow.only(outputs) if narrow.scale is None or len(narrow.scale) > 1 else None
    rounded = (some.real() if some else narrow.real()[outputs]).reshape(len(outputs), -1)
    exact, patches = layer.rows[outputs].reshape(len(outputs), -1), layer.patches(source, 256)[0]
    signal, noise = (
        np.square(x @ patches.T, dtype=np.float64).sum() for x in (exact, rounded - exact)
    )
    return float(10 * np.log10(signal / noise)) if signal and noise else None
