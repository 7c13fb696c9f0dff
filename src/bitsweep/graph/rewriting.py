"""The one way to rewrite an ONNX graph: a rule for each operator, run by onnxscript's rewriter.

A rule is given a `Match`. It calls that to add nodes, and returns the new values that replace the
matched node's outputs, or None to keep the node. Nodes that a rule adds are not matched again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeAlias
from unittest.mock import patch

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Value

from bitsweep.graph.external import array_in
from bitsweep.graph.onnx_file import TensorTypes, default_opset, tensor_types
from bitsweep.graph.reading import FreshNames, nested_nodes

Operand: TypeAlias = Value | np.ndarray | np.generic | list[int] | None
"""An array becomes a constant, and so does a list, of int64. None leaves an input out."""
Replacement: TypeAlias = Value | Sequence[Value | None] | None
_MOST_INPUTS = 18


class Builder:
    """Adds nodes to one of onnxscript's tapes. Their results are named like `name`."""

    def __init__(self, tape: Any, fresh: FreshNames, name: str, made: dict[str, Value]) -> None:
        self._tape, self._fresh, self.name, self._made = tape, fresh, name, made

    def __call__(self, operator: str, *inputs: Operand, name: str = "", **attributes: Any) -> Value:
        """Attributes that are None are left out."""
        return self.several(operator, *inputs, names=[name or self.name], **attributes)[0]

    def several(
        self, operator: str, *inputs: Operand, names: Sequence[str], **attributes: Any
    ) -> list[Value]:
        values = [
            operand if operand is None or isinstance(operand, Value) else self.constant(operand)
            for operand in inputs
        ]
        fresh = [name and self._fresh(name) for name in names]
        given = {key: value for key, value in attributes.items() if value is not None}
        made = self._tape.op(operator, *values, _outputs=fresh, _name=fresh[0], **given)
        return [made] if isinstance(made, Value) else list(made)

    def constant(self, value: np.ndarray | np.generic | list[int], name: str = "") -> Value:
        """One that was made with this name and value before is used again."""
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        known = array_of(self._made.get(name)) if name else None
        if known is None or known.dtype != array.dtype or not np.array_equal(known, array):
            fresh = self._fresh(name or f"{self.name}_constant")
            self._made[name] = self._tape.initializer(ir.tensor(array, name=fresh), fresh)
        return self._made[name]


class Match(Builder):
    """`inputs` are the node's, with None for any that it lacks."""

    def __init__(self, node: ir.Node, types: Callable[[], TensorTypes], *builder: Any) -> None:
        super().__init__(*builder)
        self.node, self._types = node, types
        self.inputs: list[Any] = [*node.inputs, *[None] * _MOST_INPUTS]

    @property
    def label(self) -> str:
        return f"{self.node.op_type} node {self.node.name or self.name!r}"

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def attributes(self, *without: str) -> dict[str, Any]:
        return {
            name: attribute
            for name, attribute in self.node.attributes.items()
            if name not in without
        }

    def is_read(self, *positions: int) -> bool:
        """Whether anything needs one of these outputs, which the node may lack."""
        outputs = (value for i, value in enumerate(self.node.outputs) if i in positions)
        return any(value.uses() or value.is_graph_output() for value in outputs)

    def again(self, *inputs: Operand, **changes: Any) -> list[Value]:
        """The node's own operator, with its attributes but for these, on other inputs."""
        names = [value.name or "" for value in self.node.outputs]
        return self.several(self.node.op_type, *inputs, names=names, **self.attributes() | changes)

    def type_of(self, value: Value) -> tuple[int, list[int | None]]:
        """Its element type and shape in the graph as it was given, where they can be inferred."""
        return self._types().get(value.name or "", (onnx.TensorProto.UNDEFINED, []))


Rule = Callable[[Match], Replacement]


def array_of(value: Value | None) -> Any:
    """None unless it is a constant."""
    if value is None or (tensor := value.const_value) is None:
        return None
    if isinstance(tensor, ir.ExternalTensor):
        return array_in(ir.serde.serialize_tensor(tensor))
    return tensor.numpy()


def everywhere(model: onnx.ModelProto, rule: Rule) -> dict[str, Rule]:
    """For a rule that chooses its nodes by their tensors, whatever their operator."""
    return {node.op_type: rule for node in model.graph.node}


def rewrite(
    model: onnx.ModelProto, rules: Mapping[str, Rule], nested: bool = False
) -> onnx.ModelProto:
    """A new model, or the same if no rule applied. `nested` reaches into the nodes' subgraphs."""
    if all(node.op_type not in rules for node in nested_nodes(model.graph)):
        return model
    from onnxscript.rewriter import RewriteRule, RewriteRuleSet

    whole, fresh = ir.serde.deserialize_model(model), FreshNames(model.graph)
    graph, types = whole.graph, cache(partial(tensor_types, model))
    graph.opset_imports.pop("ai.onnx", None)
    graph.opset_imports[""] = default_opset(model)
    nodes = graph.all_nodes() if nested else graph
    waiting = {node: _form(node) for node in nodes if node.op_type in rules}
    made: dict[str, Value] = {}

    def replace(tape: Any, **outputs: Value) -> list[Value] | None:
        node = outputs["output0"].producer()
        if node is None or node not in waiting or len(node.outputs) != len(outputs):
            return None
        name = next(value.name for value in node.outputs if value.name)
        match = Match(node, types, tape, fresh, name, made if node.graph is graph else {})
        if (result := rules[node.op_type](match)) is None:
            for unused in tape.nodes:
                unused.resize_inputs(0)
            return None
        values = [result] if isinstance(result, Value) else list(result)
        if values[0] is not None and (last := values[0].producer()):
            last.name = node.name
        return [value or Value() for value in (*values, *[None] * len(outputs))[: len(outputs)]]

    patterns = [RewriteRule(_pattern(form), replace) for form in dict.fromkeys(waiting.values())]
    with rules_by_operator():
        if not patterns or not RewriteRuleSet(patterns).apply_to_model(whole):
            return model
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]
    return ir.serde.serialize_model(whole)


@contextmanager
def rules_by_operator() -> Iterator[None]:
    """onnxscript then tries a rule only on the operator in which its pattern ends.

    It would try all of them on every node, and search the whole graph each time for one of them.
    """
    from onnxscript.rewriter import RewriteRule

    attempt = RewriteRule.try_rewrite

    def try_rewrite(rule: Any, model: Any, graph: Any, node: ir.Node, **options: Any) -> Any:
        wanted = rule._target_pattern.output_nodes[0].op_identifier()
        if wanted and wanted[1] != node.op_type:
            return None
        return attempt(rule, model, graph, node, **options)

    with patch.object(RewriteRule, "try_rewrite", try_rewrite):
        yield


def _form(node: ir.Node) -> tuple[str, str, int]:
    return node.domain, node.op_type, len(node.outputs)


def _pattern(form: tuple[str, str, int]) -> Callable[[Any], Any]:
    domain, operator, count = form
    return lambda op: getattr(op, operator)(
        _domain=domain,
        _outputs=[f"output{index}" for index in range(count)],
        _allow_other_inputs=True,
        _allow_other_attributes=True,
    )
