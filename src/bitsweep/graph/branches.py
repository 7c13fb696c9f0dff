"""Moves the nodes of each If into the main graph, where they can be quantized and compiled.

A constant condition leaves one branch. With any other, both are computed, and the If that is left
only selects between their results.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bitsweep.graph.folding import Folder
from bitsweep.graph.onnx_file import SIZED_BY_VALUES
from bitsweep.graph.reading import (
    attribute,
    label,
    names_defined,
    nested_graphs,
    nested_nodes,
    operands,
    subgraphs,
)
from bitsweep.results.model import BATCH_AXIS
from bitsweep.support.errors import BitsweepError

_BRANCHES = ("then_branch", "else_branch")
_WEIGHTED = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "LSTM", "GRU", "RNN"}
_HARMLESS_OPERAND = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"), 0),
    **dict.fromkeys(("Div", "Mod"), 1),
}
"""A second integer operand with which a branch that is not taken cannot crash."""


class _Unrunnable(Exception):
    """A node of a branch does not fit the sizes of its inputs."""


def _only_selects(node: onnx.NodeProto) -> bool:
    return all(inner.op_type == "Identity" for branch in subgraphs(node) for inner in branch.node)


def _selected(node: onnx.NodeProto) -> list[list[str]]:
    """The tensors that an If which only selects gives if its condition holds, and if not."""
    choices = []
    for branch in (attribute(node, name, None) for name in _BRANCHES):
        sources: dict[str, str] = {}
        for identity in branch.node:
            sources[identity.output[0]] = sources.get(identity.input[0], identity.input[0])
        choices.append([sources.get(value.name, value.name) for value in branch.output])
    return choices


class BranchFolder(Folder):
    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model)
        self._varying = {value.name for value in model.graph.input} - self._index.constants.keys()
        self._resized: set[str] = set()
        """Tensors whose sizes depend on the inputs' values, as the values of `_varying` ones do."""
        self._taken: str | None = None
        """Whether the branch that is being visited is taken."""
        self._on_batch = False
        self._failures: list[tuple[str, str]] = []
        """Conditions under which the model would take a branch that cannot run, and their Ifs."""

    def fold(self) -> None:
        super().fold()
        if self._failures:
            self._give_nan_on_failure()

    def visit(self, node: onnx.NodeProto) -> None:
        if node.op_type != "If":
            super().visit(node)
        elif self.is_constant(node.input[0]):
            branch = _BRANCHES[0 if self.value(node.input[0]).item() else 1]
            self._give(node, self._inline(attribute(node, branch, None)))
        elif _only_selects(node):
            self._keep_selection(node)
        elif not self._compute_both(node):
            self.keep(node)

    def keep(self, node: onnx.NodeProto) -> None:
        if self._taken:
            self._require_runnable(node)
            self._make_harmless(node)
        names = operands(node)
        varies = not self._varying.isdisjoint(names)
        if not self._resized.isdisjoint(names) or (varies and node.op_type in SIZED_BY_VALUES):
            self._resized.update(node.output)
            self._varying.update(node.output)
        elif varies and node.op_type not in ("Shape", "Size"):
            self._varying.update(node.output)
        super().keep(node)

    def _emit(self, operator: str, *inputs: str | np.ndarray) -> str:
        name = self.fresh(operator)
        names = [
            operand if isinstance(operand, str) else self.define(self.fresh(name), operand)
            for operand in inputs
        ]
        self.visit(helper.make_node(operator, names, [name], name))
        return name

    def _give(self, node: onnx.NodeProto, results: Sequence[str]) -> None:
        for result, name in zip(results, node.output, strict=True):
            self.visit(helper.make_node("Identity", [result], [name]))

    def _inline(self, original: onnx.GraphProto) -> list[str]:
        """Visits a branch's nodes under new names, and returns those of its results."""
        branch = onnx.GraphProto()
        branch.CopyFrom(original)
        new = {name: self.fresh(name) for name in sorted(names_defined(branch))}
        for graph in nested_graphs(branch):
            for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
                value.name = new.get(value.name, value.name)
            for node in graph.node:
                node.input[:] = [new.get(name, name) for name in node.input]
                node.output[:] = [new.get(name, name) for name in node.output]
        for tensor in branch.initializer:
            self.define(tensor.name, numpy_helper.to_array(tensor))
        self.visit_all(branch.node)
        return [value.name for value in branch.output]

    def _compute_both(self, node: onnx.NodeProto) -> bool:
        """Not if the If guards sizes that only a run shows, or if fixing the batch will do."""
        operators = {inner.op_type for branch in subgraphs(node) for inner in nested_nodes(branch)}
        on_batch = node.input[0] not in self._varying
        if operators & SIZED_BY_VALUES or not self._resized.isdisjoint(operands(node)):
            return False
        if on_batch and not operators & _WEIGHTED:
            return False
        start = len(self.nodes), len(self._failures)
        holds = self._emit("Reshape", node.input[0], np.zeros(0, np.int64))
        conditions = [holds, self._emit("Not", holds)]
        if self._taken:
            conditions = [self._emit("And", self._taken, condition) for condition in conditions]
        results = [
            self._try(attribute(node, name, None), taken, on_batch)
            for name, taken in zip(_BRANCHES, conditions, strict=True)
        ]
        runnable = [result for result in results if result is not None]
        if len(runnable) == len(results):
            self._keep_selection(self._selection(node, runnable))
        elif runnable and not on_batch:
            self._failures.append((conditions[results.index(None)], label(node)))
            self._give(node, runnable[0])
        else:
            del self.nodes[start[0] :], self._failures[start[1] :]
            if self._taken and not on_batch:
                raise _Unrunnable
            return False
        return True

    def _try(self, branch: onnx.GraphProto, taken: str, on_batch: bool) -> list[str] | None:
        outer, start = (self._taken, self._on_batch), (len(self.nodes), len(self._failures))
        self._taken, self._on_batch = taken, on_batch
        try:
            return self._inline(branch)
        except _Unrunnable:
            del self.nodes[start[0] :], self._failures[start[1] :]
            return None
        finally:
            self._taken, self._on_batch = outer

    def _require_runnable(self, node: onnx.NodeProto) -> None:
        """Tries it on ones. A branch for some batch sizes must run at all, and any other at one."""
        runs = []
        for batch in (1, 2):
            if subgraphs(node) or (given := self._examples(operands(node), batch)) is None:
                return
            runs.append(self.run(node, given) is not None)
        if not (all if self._on_batch else any)(runs) and not node.op_type.endswith("Sequence"):
            raise _Unrunnable

    def _examples(self, names: Iterable[str], batch: int) -> dict[str, np.ndarray] | None:
        given = {}
        for name in names:
            dims = self.dims(name)
            sizes = [batch if size == BATCH_AXIS else size for size in dims or ()]
            fixed = [size for size in sizes if isinstance(size, int)]
            if self.is_constant(name):
                given[name] = self.value(name)
            elif self.element_type(name) == TensorProto.FLOAT and dims and fixed == sizes:
                given[name] = np.ones(fixed, np.float32)
            else:
                return None
        return given

    def _make_harmless(self, node: onnx.NodeProto) -> None:
        if node.op_type not in _HARMLESS_OPERAND or self.is_constant(operand := node.input[1]):
            return
        if (kind := self.element_type(operand)) in (TensorProto.INT32, TensorProto.INT64):
            safe = np.array(_HARMLESS_OPERAND[node.op_type], helper.tensor_dtype_to_np_dtype(kind))
            node.input[1] = self._emit("Where", self._taken or "", operand, safe)

    def _selection(self, node: onnx.NodeProto, results: list[list[str]]) -> onnx.NodeProto:
        branches = {}
        for key, names in zip(_BRANCHES, results, strict=True):
            nodes = [helper.make_node("Identity", [n], [self.fresh(n)]) for n in names]
            outputs = [onnx.ValueInfoProto(name=made.output[0]) for made in nodes]
            branches[key] = helper.make_graph(nodes, key, [], outputs)
        return helper.make_node("If", node.input, node.output, node.name, **branches)

    def _keep_selection(self, node: onnx.NodeProto) -> None:
        for name, first, second in zip(node.output, *_selected(node), strict=True):
            one, other = self.dims(first), self.dims(second)
            if one is not None and other is not None and len(one) == len(other):
                dims = [a if a == b else None for a, b in zip(one, other, strict=True)]
                self.types[name] = helper.make_tensor_type_proto(self.element_type(first), dims)
        self.keep(node)

    def _give_nan_on_failure(self) -> None:
        """Where the source stops with an error, no output may look like an answer."""
        graph = self.model.graph
        made = {name for node in graph.node for name in node.output}
        floats = {
            value.name: self.fresh(value.name)
            for value in graph.output
            if value.type.tensor_type.elem_type == TensorProto.FLOAT and value.name in made
        }
        (failed, culprit), *others = self._failures
        if not floats:
            raise BitsweepError(
                f"{culprit} has a branch that cannot run at these input sizes. Export the model "
                "with the other branch only."
            )
        for node in nested_nodes(graph):
            node.input[:] = [floats.get(name, name) for name in node.input]
            node.output[:] = [floats.get(name, name) for name in node.output]
        for condition, _ in others:
            graph.node.append(helper.make_node("Or", [failed, condition], [self.fresh("failed")]))
            failed = graph.node[-1].output[0]
        nan = self.fresh("nan")
        graph.initializer.append(numpy_helper.from_array(np.array(np.nan, np.float32), nan))
        for name, result in floats.items():
            graph.node.append(helper.make_node("Where", [failed, nan, result], [name]))
