"""One model as the tuner sees it: its kernels, their times inside it, and its time as a whole."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import tvm

from bitsweep.compiler.context import Context
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph, generic_functions, op_name
from bitsweep.compiler.ir.kernel import Choice
from bitsweep.compiler.pipeline import lower_operators, plan_kernels
from bitsweep.results.tuning import WholeModel
from bitsweep.runtimes.device import Device
from bitsweep.runtimes.tvm_library import TvmLibrary
from bitsweep.support.watchdog import time_limit
from bitsweep.tuning.bench import Bench, Timer, linked
from bitsweep.tuning.generator_task import generator_tasks
from bitsweep.tuning.records import Candidate
from bitsweep.tuning.task import TuningTask

_PROFILE_SECONDS = 1.0
_COMPARISON_SECONDS = 4.0
_FEWEST_PAIRS = 5


class TunedModel:
    """`context` describes the untuned compilation, and `searches` which kernels become tasks."""

    def __init__(
        self,
        module: tvm.IRModule,
        context: Context,
        inputs: list[np.ndarray],
        searches: Collection[str],
        device: Device | None = None,
    ) -> None:
        self._bench = Bench(context, device=device or Device())
        self._module, self._context, self._inputs = module, context, inputs
        planned = plan_kernels(module, context.fresh())
        self.operators = [
            call.key if (call := KernelCall.match(value)) else op_name(value)
            for _, value in Graph(planned).calls()
        ]
        """In their order, which tells this model from another with the same kinds of kernel."""
        self._task_of: dict[str, TuningTask] = {}
        """By a kernel's key, or by a generic function's name."""
        if "generators" in searches:
            self._task_of.update(generator_tasks(Graph(planned), self._bench))
        if "metaschedule" in searches and context.backend.kernels_are_tir:
            self._add_functions(lower_operators(planned, context.fresh()))
        self.tasks = list(dict.fromkeys(self._task_of.values()))

    def _add_functions(self, module: tvm.IRModule) -> None:
        from bitsweep.tuning.metaschedule_task import MetaScheduleTask, is_searchable

        calls = (call for _, call in Graph(module).calls() if op_name(call) == "call_tir")
        inputs = {call.args[0].name_hint: len(call.args[1].fields) for call in calls}
        by_key: dict[str, TuningTask] = {}
        for variable, function in generic_functions(module):
            name = variable.name_hint
            if name in inputs and is_searchable(function):
                outputs = len(function.params) - inputs[name]
                task = MetaScheduleTask(name, function, outputs, self._bench)
                self._task_of[name] = by_key.setdefault(task.key, task)

    @cached_property
    def _untuned(self) -> tuple[TvmLibrary, Context]:
        context = self._context.fresh()
        return linked(self._module, context, self._bench.device), context

    def profile(self) -> float:
        """Set each task's time from a run of the untuned model, and return all kernels' time."""
        library, context = self._untuned
        times = library.time_steps(self._inputs, context.work, _PROFILE_SECONDS)
        seconds: Counter[str] = Counter()
        for name, calls in times.items():
            keys = context.keys.get(name, [name])
            for key in keys:
                seconds[key] += sum(calls) / len(keys)  # type: ignore[assignment]
        for key, task in self._task_of.items():
            task.seconds += seconds[key]
        return sum(map(sum, times.values()))

    def time_against_untuned(self, chosen: Mapping[TuningTask, Candidate]) -> WholeModel:
        """Both run whole, in turns. `ratio` is the median of tuned over untuned."""
        context = self._context.fresh()
        choices, context.schedules = split_by_search(chosen)
        context.tuned = {**context.tuned, **choices}
        libraries = self._untuned[0], linked(self._module, context, self._bench.device)
        runs = [library.timer(self._inputs) for library in libraries]

        def milliseconds(run: Timer) -> float:
            with time_limit():
                # The first call brings the weights back into the caches.
                run()
                return 1000 * run()

        pairs: list[list[float]] = []
        deadline = time.monotonic() + _COMPARISON_SECONDS
        while len(pairs) < _FEWEST_PAIRS or time.monotonic() < deadline:
            pairs.append(list(map(milliseconds, runs)))
        untuned, tuned = np.array(pairs).T
        ratio = float(np.median(tuned / untuned))
        kept: Any = "tuned" if ratio < 1 else "untuned"
        return WholeModel(
            ratio=ratio, kept=kept, untuned_ms=untuned.tolist(), tuned_ms=tuned.tolist()
        )


def split_by_search(
    chosen: Mapping[TuningTask, Candidate],
) -> tuple[dict[str, Choice], dict[str, str]]:
    """The generators' choices and MetaSchedule's traces, by key."""
    return (
        {task.key: choice for task, choice in chosen.items() if isinstance(choice, Choice)},
        {task.key: trace for task, trace in chosen.items() if isinstance(trace, str) and trace},
    )
