"""Respells the float operators that ONNX Runtime's optimizers write, as standard ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from bitsweep.errors import BitsweepError
from bitsweep.models.editing import GraphEditor, attribute, attributes_of, label
from bitsweep.models.onnx_file import MICROSOFT

_ACTIVATION_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def is_fused(node: onnx.NodeProto) -> bool:
    return node.domain == MICROSOFT and node.op_type in _RESPELLINGS


def mark_fused_operators(graph: onnx.GraphProto) -> None:
    """One of them comes in the standard's domain, where the opset converter would refuse it."""
    for node in graph.node:
        if node.op_type == "SimplifiedLayerNormalization":
            node.domain = MICROSOFT


def respell_fused_operators(model: onnx.ModelProto) -> None:
    """Edits the model in place. Its opset must be at least 20."""
    if not any(map(is_fused, model.graph.node)):
        return
    editor = GraphEditor(model.graph)
    needed = {name for node in model.graph.node for name in node.input}
    needed.update(value.name for value in model.graph.output)
    for node in model.graph.node:
        if not is_fused(node):
            editor.nodes.append(node)
            continue
        results = _RESPELLINGS[node.op_type](_Writer(editor, node))
        for index, name in enumerate(node.output):
            if name and index in results:
                editor.nodes.append(onnx.helper.make_node("Identity", [results[index]], [name]))
            elif name and name in needed:
                raise BitsweepError(
                    f"{label(node)} gives statistics that are read. Export the model without them."
                )
    editor.finish()


class _Writer:
    """Each method spells one operator, and returns its outputs by their number."""

    def __init__(self, editor: GraphEditor, node: onnx.NodeProto) -> None:
        self._editor, self._node, self._given = editor, node, [*node.input, *[""] * 4]

    def _op(self, operator: str, *inputs: str | float | list[int], **attributes: Any) -> str:
        name = self._node.output[0]
        names = [
            each
            if isinstance(each, str)
            else self._editor.constant(name, np.array(each, int if isinstance(each, list) else "f"))
            for each in inputs
        ]
        return self._editor.node(operator, names, name, **attributes)

    def _plus(self, value: str, *terms: str) -> str:
        for term in filter(None, terms):
            value = self._op("Add", value, term)
        return value

    def _activated(self, value: str, parameters: list[float]) -> dict[int, str]:
        name = attribute(self._node, "activation", b"Identity").decode()
        if name == "Clip":
            return {0: self._op(name, value, *parameters)}
        named = zip(_ACTIVATION_PARAMETERS.get(name, ()), parameters, strict=False)
        if not onnx.defs.has(name) or (parameters and name not in _ACTIVATION_PARAMETERS):
            raise BitsweepError(
                f"{label(self._node)} holds a fused {name}. Give the model as it was before "
                "ONNX Runtime optimized it."
            )
        return {0: self._op(name, value, **dict(named))}

    def _own_attributes(self) -> dict[str, Any]:
        given = attributes_of(self._node).items()
        return {key: value for key, value in given if not key.startswith("activation")}

    def gelu(self) -> dict[int, str]:
        form = "tanh" if self._node.op_type == "FastGelu" else "none"
        return {0: self._op("Gelu", self._plus(*self._given[:2]), approximate=form)}

    def quick_gelu(self) -> dict[int, str]:
        source, gain = self._given[0], attribute(self._node, "alpha", 1.702)
        return {0: self._op("Mul", source, self._op("Sigmoid", self._op("Mul", source, gain)))}

    def convolution(self) -> dict[int, str]:
        sums = self._op("Conv", *filter(None, self._given[:3]), **self._own_attributes())
        parameters = attribute(self._node, "activation_params", [])
        return self._activated(self._plus(sums, self._given[3]), parameters)

    def gemm(self) -> dict[int, str]:
        given = attributes_of(self._node)
        parameters = [given[key] for key in ("activation_alpha", "activation_beta") if key in given]
        sums = self._op("Gemm", *self._node.input, **self._own_attributes())
        return self._activated(sums, parameters)

    def matmul(self) -> dict[int, str]:
        node, factors = self._node, []
        if attribute(node, "transBatchA", 0) or attribute(node, "transBatchB", 0):
            raise BitsweepError(
                f"{label(node)} transposes its batch. Give the model as it was before ONNX "
                "Runtime optimized it."
            )
        for name, side in zip(node.input, "AB", strict=True):
            is_flipped = attribute(node, f"trans{side}", 0)
            factors.append(
                self._op("Einsum", name, equation="...ij->...ji") if is_flipped else name
            )
        return {0: self._op("Mul", self._op("MatMul", *factors), attribute(node, "alpha", 1.0))}

    def skip_layer_norm(self) -> dict[int, str]:
        source, skip, gain, shift, bias = self._given[:5]
        total, epsilon = self._plus(source, bias, skip), attribute(self._node, "epsilon", 1e-12)
        inputs = filter(None, (total, gain, shift))
        return {0: self._op("LayerNormalization", *inputs, epsilon=epsilon), 3: total}

    def rms_norm(self) -> dict[int, str]:
        source, gain = self._given[:2]
        epsilon, axis = attribute(self._node, "epsilon", 1e-5), attribute(self._node, "axis", -1)
        rows = source if axis == -1 else self._op("Flatten", source, axis=axis)
        scaled = self._unit_rms(rows, epsilon)
        if axis != -1:
            scaled = self._op("Reshape", scaled, self._op("Shape", source))
        return {0: self._op("Mul", scaled, gain)}

    def skip_rms_norm(self) -> dict[int, str]:
        source, skip, gain, bias = self._given[:4]
        total, epsilon = self._plus(source, bias, skip), attribute(self._node, "epsilon", 1e-12)
        return {0: self._op("Mul", self._unit_rms(total, epsilon), gain), 3: total}

    def _unit_rms(self, rows: str, epsilon: float) -> str:
        power = self._op("ReduceMean", self._op("Mul", rows, rows), [-1])
        return self._op("Div", rows, self._op("Sqrt", self._op("Add", power, epsilon)))


_RESPELLINGS: dict[str, Callable[[_Writer], dict[int, str]]] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _Writer.gelu),
    "QuickGelu": _Writer.quick_gelu,
    "FusedConv": _Writer.convolution,
    "FusedGemm": _Writer.gemm,
    "FusedMatMul": _Writer.matmul,
    "SkipLayerNormalization": _Writer.skip_layer_norm,
    "SimplifiedLayerNormalization": _Writer.rms_norm,
    "SkipSimplifiedLayerNormalization": _Writer.skip_rms_norm,
}
