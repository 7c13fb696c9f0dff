"""What torch assumed of the open sizes while it traced a module, such as each branch on one.

An ONNX graph keeps none of these guards. Outside them it may compute anything.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from bitsweep.models.size_search import Sizes, SizeSpace
from bitsweep.results.model import BATCH_AXIS
from bitsweep.support.steplog import log

Axes = Sequence[Mapping[int, str]]
"""For each input, the names of the sizes of its open axes."""

_MOST_TRACES = 4
_FEW = 4
"""So many sizes are quicker to run than to trace."""


class Guards:
    """Those of one traced program, as tests on the named sizes."""

    def __init__(self, program: Any, axes: Axes) -> None:
        inputs = [
            node.meta["val"]
            for node in program.graph.find_nodes(op="placeholder")
            if node.name in program.graph_signature.user_inputs
        ]
        named = {name: sympy.Symbol(name, integer=True) for x in axes for name in x.values()}
        symbols, conditions, environment = {}, [], None
        for tensor, names in zip(inputs, axes, strict=True):
            for axis, name in names.items():
                size = tensor.shape[axis]
                if isinstance(size, torch.SymInt):
                    environment = size.node.shape_env
                    symbols[size.node._expr] = named[name]
                    size = size.node.expr
                # torch may have replaced a size by a number, or by a term in the others.
                conditions.append(sympy.Eq(named[name], size, evaluate=False))
        if environment:
            conditions += _conditions_in(environment, symbols)
        ours = {condition.xreplace(symbols) for condition in conditions} - {sympy.true}
        # The rest are on sizes that depend on the values, which only data can try.
        self._tests = [_compiled(x) for x in ours if x.free_symbols <= set(named.values())]
        log.info("traced under the guards %s", sorted(map(str, ours)))

    def __bool__(self) -> bool:
        return bool(self._tests)

    def outcomes(self, sizes: Sizes) -> list[bool]:
        return [test(sizes) for test in self._tests]

    def hold(self, sizes: Sizes) -> bool:
        return all(self.outcomes(sizes))


def _conditions_in(environment: Any, symbols: Mapping[Any, Any]) -> Iterator[Any]:
    yield from (guard.expr for guard in environment.guards)
    for asserts in environment.deferred_runtime_asserts.values():
        yield from (assertion.expr for assertion in asserts)
    for symbol in symbols.keys() & environment.var_to_range.keys():
        bounds = environment.var_to_range[symbol]
        if bounds.lower > 1:
            yield symbol >= bounds.lower
        if bounds.upper.is_Integer:
            yield symbol <= bounds.upper


def _compiled(condition: Any) -> Callable[[Sizes], bool]:
    symbols = list(condition.free_symbols)
    modules = [{"math": math, "torch": torch}]
    function = sympy.lambdify(symbols, condition, modules, PythonPrinter())

    def test(sizes: Sizes) -> bool:
        try:
            return bool(function(*(sizes[symbol.name] for symbol in symbols)))
        except (ArithmeticError, ValueError):
            return False

    return test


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
        usual = space.usual
        scanned = ({BATCH_AXIS: space.batch} | sizes for sizes in space.scan())
        left = [x for x in scanned if not any(guards.hold(x) for guards in self.guards)]
        left.sort(key=lambda sizes: sum(abs(math.log(sizes[x] / usual[x])) for x in usual))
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
