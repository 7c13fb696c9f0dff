"""Spends a budget on a model's kernels, most of it where the time is."""

import time
from collections import Counter
from collections.abc import Sequence

from bitsweep.support.steplog import Progress, terminal
from bitsweep.tuning.records import Candidate, RecordStore, TuningRecord
from bitsweep.tuning.settings import Tuning
from bitsweep.tuning.task import TuningTask, standings

_TRIALS_PER_VISIT = 4
"""Few, so that even a small budget reaches many kernels."""
_TIMES_TO_CONFIRM = 3


class Search:
    def __init__(self, tasks: Sequence[TuningTask], store: RecordStore) -> None:
        self.tasks, self._store = tasks, store

    def records(self, task: TuningTask) -> list[TuningRecord]:
        """Only those that this pass list may use."""
        stored = self._store.of(task.key)
        return [r for r in stored if r.rule == task.rule and task.accepts(r.choice)]

    def history(self) -> list[tuple[TuningTask, TuningRecord]]:
        """Every record of this model's kernels, oldest first."""
        owners = {record: task for task in self.tasks for record in self.records(task)}
        return [(owners[record], record) for record in self._store.all if record in owners]

    @property
    def trials(self) -> int:
        return sum(len(self.records(task)) for task in self.tasks)

    def best(self) -> dict[TuningTask, Candidate]:
        """For each kernel that has been measured."""
        measured = {task: records for task in self.tasks if (records := self.records(task))}
        return {task: task.best(records)[0] for task, records in measured.items()}

    def run(self, budget: Tuning) -> None:
        """Trials that are already in the store count towards the budget."""
        deadline, done = time.monotonic() + budget.seconds, self.trials
        per_visit = min(max(budget.trials // max(len(self.tasks), 1), 1), _TRIALS_PER_VISIT)
        progress = Progress(budget.trials, "trials")
        waiting = {task: self._promise(task) for task in self.tasks}
        while waiting and done < budget.trials and time.monotonic() < deadline:
            task = max(waiting, key=waiting.__getitem__)
            if tried := self._visit(task, min(per_visit, budget.trials - done)):
                waiting[task], done = self._promise(task), done + tried
                progress.update(done, f"{max(deadline - time.monotonic(), 0):.0f} s left")
            else:
                del waiting[task]

    def _promise(self, task: TuningTask) -> float:
        """A kernel's time, shrinking with every trial, so that no kernel takes them all."""
        records = self.records(task)
        return task.seconds * task.best(records)[1] / (1 + len(records) / 2) ** 1.5

    def _visit(self, task: TuningTask, count: int) -> int:
        records = self.records(task)
        # The best of many noisy times is partly luck, so a leader is timed again.
        leaders = [candidate for ratio, candidate in standings(records)[:1] if ratio < 1]
        times_timed = Counter(record.choice for record in records)
        again = [candidate for candidate in leaders if times_timed[candidate] < _TIMES_TO_CONFIRM]
        fresh = task.propose(records, count - len(again)) if count > len(again) else []
        candidates = [*again, *fresh]
        if not candidates:
            return 0
        rule_seconds, *times = task.measure(candidates)
        for candidate, seconds in zip(candidates, times, strict=True):
            if seconds is None:
                terminal.warning("a candidate for %s failed its check and is not used", task.label)
            self._store.append(
                TuningRecord(task.key, candidate, seconds, task.rule, rule_seconds or 0)
            )
        return len(candidates)
