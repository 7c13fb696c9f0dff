"""Merges chains of kernels into kernels of several stages, where the backend expects a gain."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import tvm
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.backends.interface import Backend
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph, rewriting_pass
from bitsweep.compiler.ir.stages import merged

_MOST_STAGES = 3
"""The check's tolerance grows with each layer that it is carried through."""


class _Split(NamedTuple):
    """A way to cut a chain: what it gains, and each merged call by the variable of its result."""

    gain: float
    merges: dict[Var, KernelCall]


def fuse_layers(backend: Backend) -> tvm.transform.Pass:
    @cache
    def merges_in(graph: Graph) -> dict[Var, KernelCall]:
        splits = (_best_split(chain, backend) for chain in _chains(graph))
        return {var: call for split in splits for var, call in split.merges.items()}

    def fuse(graph: Graph, var: Var, value: Call) -> Expr | None:
        if not (call := merges_in(graph).get(var)):
            return None
        return replace(call, choice=backend.choices(call.kernel, ())[0]).build(value.ty)

    return rewriting_pass("FuseLayers", fuse)


def _chains(graph: Graph) -> list[list[tuple[Var, KernelCall]]]:
    """Runs of kernels in which each is the only reader of the one before."""
    by_last: dict[Var, list[tuple[Var, KernelCall]]] = {}
    for var, value in graph.calls():
        if not (call := KernelCall.match(value)):
            continue
        source, chain = call.inputs[0], []
        if source in by_last and graph.has_one_reader(source):
            _, before = by_last[source][-1]
            if before.kernel.dst == call.kernel.src:
                chain = by_last.pop(source)
        by_last[var] = [*chain, (var, call)]
    return list(by_last.values())


def _best_split(chain: list[tuple[Var, KernelCall]], backend: Backend) -> _Split:
    best = [_Split(0, {})]
    for end, (var, _) in enumerate(chain, 1):
        options = [best[-1]]
        for start in range(max(end - _MOST_STAGES, 0), end - 1):
            call = merged([call for _, call in chain[start:end]])
            if (gain := backend.fusion_gain(call.kernel)) > 0:
                options.append(_Split(best[start].gain + gain, best[start].merges | {var: call}))
        best.append(max(options, key=lambda split: split.gain))
    return best[-1]
