"""The search among a kernel generator's choices."""

from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np
from tvm import tirx

from bitsweep.compiler.backends.interface import OPEN
from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.kernel import Choice
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.passes.generate.add_generation import open_key
from bitsweep.compiler.passes.generate.emit_kernels import data_of
from bitsweep.tuning.bench import Program, compare
from bitsweep.tuning.gpu_bench import GpuProgram
from bitsweep.tuning.records import Candidate, TuningRecord
from bitsweep.tuning.task import TuningTask

_UNWRITTEN = 77


class GeneratorTask(TuningTask):
    """Proposes in turn the cost model's next choice, and the one nearest to the best so far."""

    _signature_rows: int | None = None

    def __init__(self, graph: Graph, call: KernelCall, context: Context, model_bytes: int) -> None:
        self._graph, self._call, self._context = graph, call, context
        self._model_bytes = model_bytes
        self.choices = context.backend.choices(call.kernel, context.passes)
        super().__init__(call.key, call.kernel.label, context.tuned.get(call.key, self.choices[0]))

    def accepts(self, candidate: Candidate) -> bool:
        return candidate in self.choices

    def propose(self, records: Sequence[TuningRecord], count: int) -> Sequence[Candidate]:
        tried = {self.rule, *(record.choice for record in records)}
        ranked = [choice for choice in self.choices if choice not in tried]
        best = self._choice(self.best(records)[0])
        nearest = sorted(ranked, key=lambda choice: _distance(choice, best)) if records else ranked
        in_turn = (choice for pair in zip(ranked, nearest, strict=True) for choice in pair)
        return list(dict.fromkeys(in_turn))[:count]

    def measure(self, candidates: Sequence[Candidate]) -> list[float | None]:
        programs = [self.program(candidate) for candidate in (self.rule, *candidates)]
        return compare(programs, *self.arguments())

    def program(self, candidate: Candidate) -> Program | GpuProgram:
        if self._context.is_gpu:
            return GpuProgram(*self._generated(candidate), self._context, self.device)
        return Program(
            *self._generated(candidate), self._context.target, self._model_bytes, self.device
        )

    def arguments(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Seeded inputs, and the outputs as the kernel finds them."""
        kernel, rng = self._call.kernel, np.random.default_rng(0)
        inputs = [_random_tensor(layout, rng) for layout in (kernel.src, *kernel.operands)]
        return inputs, [np.full(kernel.dst.count, _UNWRITTEN, kernel.dst.dtype)]

    def function(self, candidate: Candidate) -> tirx.PrimFunc:
        return self._generated(candidate)[0]

    def _generated(self, candidate: Candidate) -> tuple[tirx.PrimFunc, list[np.ndarray]]:
        backend, choice = self._context.backend, self._choice(candidate)
        signature, constants = backend.prepare(
            self._call.kernel, choice, data_of(self._graph, self._call)
        )
        return backend.function(replace(signature, rows=self._signature_rows), choice), [
            *constants.values()
        ]

    def _choice(self, candidate: Candidate) -> Choice:
        return self.choices[self.choices.index(candidate)]


class OpenRowsTask(GeneratorTask):
    """A language model's kernel for any number of rows, at the number that it was seen to get.

    Only the tile's height is free, as its width decides how the shared weights are stored.
    """

    _signature_rows = OPEN

    def __init__(
        self, graph: Graph, call: KernelCall, context: Context, model_bytes: int, rows: int
    ) -> None:
        super().__init__(graph, call, context, model_bytes)
        self.key, self._rows = open_key(call), rows
        self.label = f"{call.kernel.op.names(call.kernel)[0]}_rows at M={rows}"
        self.rule = rule = call.choice or self.choices[0]
        heights = {each.pixels for each in self.choices if each.blocks == rule.blocks} | {
            rule.pixels
        }
        self.choices = tuple(
            replace(rule, pixels=pixels) for pixels in sorted(heights, reverse=True)
        )

    def arguments(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        rows, batch = self._rows, self._call.kernel.dst.batch
        inputs, outputs = (
            [np.resize(x, (rows, x.size // batch)) for x in arrays]
            for arrays in super().arguments()
        )
        return inputs, outputs


def _distance(first: Choice, second: Choice) -> int:
    return sum(a != b for a, b in zip(astuple(first), astuple(second), strict=True))


def _random_tensor(layout: Layout, rng: np.random.Generator) -> np.ndarray:
    if layout.mirror:
        floats = _random_tensor(replace(layout, mirror=None), rng)
        return np.concatenate([floats, floats.astype(layout.mirror).view(np.float32)])
    if "float" in layout.dtype:
        return rng.standard_normal(layout.count, np.float32).astype(layout.dtype)
    return rng.integers(0, np.iinfo(layout.dtype).max + 1, layout.count).astype(layout.dtype)
