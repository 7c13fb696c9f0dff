"""What torch assumed of the dynamic dimensions while it traced a module, as in a branch on one.

An ONNX graph keeps none of these guards. Outside them it may compute anything.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from bitsweep.models.size_search import Sizes, SizeSpace
from bitsweep.results.model import BATCH_AXIS
from bitsweep.support.steplog import log

Axes = Sequence[Mapping[int, str]]
"""For each input, the names of the sizes of its dynamic axes."""

_MODULES = {"math": math, "torch": torch}
_MOST_TRACES = 4
_FEW = 4
"""So many sizes are quicker to run than to trace."""


class Guards:
    """Those of one traced program, as Python expressions of torch's symbols for the sizes."""

    def __init__(self, program: Any, axes: Axes) -> None:
        inputs = [
            node.meta["val"]
            for node in program.graph.find_nodes(op="placeholder")
            if node.name in program.graph_signature.user_inputs
        ]
        sizes = [
            (name, tensor.shape[axis])
            for tensor, names in zip(inputs, axes, strict=True)
            for axis, name in names.items()
        ]
        nodes = [(name, size.node) for name, size in sizes if isinstance(size, torch.SymInt)]
        self._names = {str(node._expr): name for name, node in nodes}
        printed = PythonPrinter().doprint
        # torch may have replaced a size by a number, or by a term in the others.
        texts = {f"{name} == {size}" for name, size in sizes if isinstance(size, int)}
        texts |= {f"{name} == {printed(x.expr)}" for name, x in nodes if x.expr != x._expr}
        for condition in _conditions_in(nodes[0][1].shape_env) if nodes else ():
            # The rest are on sizes that depend on the values, which only data can try.
            if set(map(str, condition.free_symbols)) <= self._names.keys():
                texts.add(printed(condition))
        log.info("traced with %s under the guards %s", self._names, sorted(texts))
        self._codes = [compile(text, "guard", "eval") for text in sorted(texts)]

    def __bool__(self) -> bool:
        return bool(self._codes)

    def outcomes(self, sizes: Sizes) -> list[bool]:
        values = sizes | {symbol: sizes[name] for symbol, name in self._names.items()}
        return [_holds(code, values) for code in self._codes]

    def hold(self, sizes: Sizes) -> bool:
        return all(self.outcomes(sizes))


def _conditions_in(environment: Any) -> Iterator[Any]:
    yield from (guard.expr for guard in environment.guards)
    for assertions in environment.deferred_runtime_asserts.values():
        yield from (assertion.expr for assertion in assertions)
    for symbol, bounds in environment.var_to_range.items():
        if bounds.lower.is_Integer and bounds.lower > 1:
            yield symbol >= bounds.lower
        if bounds.upper.is_Integer:
            yield symbol <= bounds.upper


def _holds(code: CodeType, values: Sizes) -> bool:
    """As torch evaluates its own guards."""
    try:
        return bool(eval(code, _MODULES, values))
    except (ArithmeticError, ValueError):
        return False


@dataclass
class Traces:
    """The guards of the export, and of each further way through the module that `trace` found."""

    guards: list[Guards]
    trace: Callable[[Sizes], Guards | None] = lambda _: None
    _traces: int = 0

    def suspects(self, space: SizeSpace) -> Iterator[Sizes]:
        """Sizes at which the module takes another way, the nearest first.

        Many guards only choose between equal ways, so a run decides. Once a size has passed, it is
        traced as well, to find the branches that lie behind the one that was taken.
        """
        if not (space.ranges and all(self.guards)):
            return
        optimal = space.optimal
        scanned = ({BATCH_AXIS: space.batch} | sizes for sizes in space.scan())
        left = [x for x in scanned if not any(guards.hold(x) for guards in self.guards)]
        left.sort(key=lambda sizes: sum(abs(math.log(sizes[x] / optimal[x])) for x in optimal))
        while len(left) > _FEW:
            yield (sizes := left.pop(0))
            if (guards := self._trace_once_more(sizes)) is not None:
                left = [other for other in left if not guards.hold(other)]
            else:
                # It then stands for all sizes at which the same guards fail.
                outcomes = self.guards[0].outcomes
                left = [other for other in left if outcomes(other) != outcomes(sizes)]
        yield from left

    def _trace_once_more(self, sizes: Sizes) -> Guards | None:
        self._traces += 1
        guards = self.trace(sizes) if self._traces <= _MOST_TRACES else None
        if guards is not None:
            self.guards.append(guards)
        return guards
