"""TVM's MetaSchedule, for a function that no generator made.

It proposes the schedules. They are checked, timed and recorded like any other candidate, because
MetaSchedule's own loop checks nothing and records only whole rounds.
"""

import json
import sys
from collections.abc import Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from tvm import tirx
from tvm.s_tir import meta_schedule
from tvm.target import Target

from bitsweep.compiler.ir.graph import parameter_types
from bitsweep.compiler.passes.schedule.schedule_generic import generic_schedule
from bitsweep.compiler.passes.schedule.use_tuned_schedules import applied, function_key, replayed
from bitsweep.support.steplog import last_line, log
from bitsweep.tuning.bench import Bench, KernelCode
from bitsweep.tuning.records import Candidate, TuningRecord
from bitsweep.tuning.task import TuningTask

_GENERIC = ""
_DATA_TYPES = {"float32", "uint8", "int8"}
"""Wider integers may be indices, which random values would send out of bounds."""
_INTRINSICS = "tvm.s_tir.tensor_intrin"
_RANDOM_TRIALS = 16
_POPULATION = 128


def is_searchable(function: tirx.PrimFunc) -> bool:
    types = {dtype for _, dtype in parameter_types(function) or ()}
    return bool(types) and types <= _DATA_TYPES


class MetaScheduleTask(TuningTask):
    """The function's last `outputs` arguments are its results."""

    def __init__(self, name: str, function: tirx.PrimFunc, outputs: int, bench: Bench) -> None:
        super().__init__(function_key(function), name, _GENERIC)
        self._function, self._outputs, self._bench = function, outputs, bench
        context = self._context = bench.context
        self._target = Target({**context.target.export(), "num-cores": context.threads})
        self._learned = 0

    def accepts(self, candidate: Candidate) -> bool:
        return isinstance(candidate, str)

    def propose(self, records: Sequence[TuningRecord], count: int) -> Sequence[Candidate]:
        self._learn(records[self._learned :])
        self._learned = len(records)
        # Seeded by the number of records, so that a resumed search does not repeat itself.
        search = self._tune_context(seed=len(records) + 1)
        search.pre_tuning(count, count, search.generate_design_space(), self._database, self._model)
        found = search.generate_measure_candidates() or []
        search.post_tuning()
        traces = (json.dumps(option.sch.trace.as_json(), default=_plain) for option in found)
        tried = {record.choice for record in records}
        return [trace for trace in dict.fromkeys(traces) if trace not in tried][:count]

    def measure(self, candidates: Sequence[Candidate]) -> list[float | None]:
        functions = {self.rule: self.function(self.rule)}
        for candidate in candidates:
            try:
                # One that does not build would take the whole library with it.
                function = self.function(candidate)
                tirx.build(function.with_attr("global_symbol", "kernel"), self._context.target)
                functions[candidate] = function
            except (RuntimeError, ValueError) as error:
                log.info("%s: a schedule does not build: %s", self.label, last_line(error))
        rng = np.random.default_rng(0)
        # Positive, so that roots and quotients are defined.
        arrays = [
            rng.uniform(1, 2 if dtype == "float32" else 127, shape).astype(dtype)
            for shape, dtype in parameter_types(self._function) or ()
        ]
        kernels: list[KernelCode] = [(function, []) for function in functions.values()]
        times = self._bench.compare(kernels, arrays[: -self._outputs], arrays[-self._outputs :])
        seconds = dict(zip(functions, times, strict=True))
        return [seconds.get(candidate) for candidate in (self.rule, *candidates)]

    def function(self, candidate: Candidate) -> tirx.PrimFunc:
        if candidate != _GENERIC:
            return replayed(self._function, str(candidate))
        is_scheduled = "schedule_generic" in self._context.passes
        return generic_schedule(self._function, self._context) if is_scheduled else self._function

    def describe(self, candidate: Candidate) -> list[str]:
        if candidate == _GENERIC:
            return ["TVM's lowering, as without tuning"]
        return list(applied(self._function, str(candidate)).trace.as_python())

    @cached_property
    def _database(self) -> Any:
        return meta_schedule.database.MemoryDatabase()

    @cached_property
    def _model(self) -> Any:
        return meta_schedule.cost_model.XGBModel(
            num_warmup_samples=_RANDOM_TRIALS, num_tuning_cores=self._context.threads
        )

    def _tune_context(self, seed: int) -> Any:
        # The plain rules use no tensor intrinsic, and importing them all takes over a minute.
        sys.modules.setdefault(_INTRINSICS, ModuleType(_INTRINSICS))
        space = meta_schedule.space_generator.PostOrderApply(
            sch_rules=meta_schedule.ScheduleRule.create("llvm"),
            postprocs=meta_schedule.Postproc.create("llvm"),
            mutator_probs=meta_schedule.Mutator.create("llvm"),
        )
        strategy = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=_POPULATION, init_min_unmeasured=_POPULATION // 4, genetic_num_iters=3
        )
        return meta_schedule.TuneContext(
            self._function,
            target=self._target,
            space_generator=space,
            search_strategy=strategy,
            rand_state=seed,
            num_threads=self._context.threads,
        )

    def _learn(self, records: Sequence[TuningRecord]) -> None:
        """Give measurements, this run's or an earlier one's, to the population and cost model."""
        search, candidates, results = self._tune_context(seed=1), [], []
        workload = self._database.commit_workload(search.mod)
        arguments = meta_schedule.arg_info.ArgInfo.from_prim_func(self._function)
        for record in records:
            if record.seconds is None:
                continue
            schedule, times = applied(self._function, str(record.choice)), [record.ratio]
            self._database.commit_tuning_record(
                meta_schedule.database.TuningRecord(
                    schedule.trace, workload, times, self._target, arguments
                )
            )
            candidates.append(meta_schedule.MeasureCandidate(schedule, arguments))
            results.append(meta_schedule.runner.RunnerResult(times, None))
        if candidates:
            self._model.update(search, candidates, results)


def _plain(value: Any) -> Any:
    """TVM's containers and numbers, for JSON."""
    return value.value if isinstance(value, tirx.IntImm | tirx.FloatImm) else list(value)
