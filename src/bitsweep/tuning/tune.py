"""The tune step: profiles a model, searches its kernels, and keeps what makes the whole faster."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from bitsweep.compiler.emit.build import context_for, open_model
from bitsweep.compiler.settings import PassPlan
from bitsweep.data.inputs import Inputs
from bitsweep.data.kinds.seeded import SeededSamples
from bitsweep.results.model import Export
from bitsweep.results.target import ProbedTarget
from bitsweep.results.tuning import Choices, Verdict, WholeModel
from bitsweep.runtimes.device import Device, on_device
from bitsweep.runtimes.remote.rpc_cpu import require_probed_device
from bitsweep.support.steplog import terminal
from bitsweep.tuning.model import TunedModel, split_by_search
from bitsweep.tuning.records import Candidate, RecordStore, closest_verdict
from bitsweep.tuning.search import Search
from bitsweep.tuning.search_log import write_search_log
from bitsweep.tuning.settings import Tuning
from bitsweep.tuning.task import TuningTask

_Subject = tuple[str, str, str]
"""What a verdict is about: the model, its passes and the choices."""


class _Outcome(NamedTuple):
    search: Search
    chosen: dict[TuningTask, Candidate]
    untuned_seconds: float | None
    whole_model: WholeModel | None
    note: str | None = None


def tune_model(
    onnx_path: Path,
    info_path: Path,
    target_path: Path,
    passes: Sequence[str] | PassPlan,
    batch: int,
    budget: Tuning,
    store_folder: Path,
    code_key: str,
    choices_path: Path,
    log_folder: Path,
    cache_folder: Path | None = None,
    processes: int = 1,
) -> None:
    """Records are reused while `code_key`, which identifies the kernel generators, is the same."""
    context = context_for(probed := ProbedTarget.read(target_path), passes)
    context.cache_folder, context.processes = cache_folder, processes
    untimed, conditions = probed.not_timed(), probed.timing_conditions() | {"code": code_key}
    if untimed:
        terminal.info("nothing is measured, because %s", untimed["reason"])
        probed = ProbedTarget(absent=untimed["reason"])
    store = RecordStore(store_folder, conditions, context.backend.stored_choice)
    # What cannot run here is built for the machine that its records come from.
    must_match = ["target", "threads"] + ["cpu"] * (not untimed)
    notes = store.consult(list(map(Path, budget.records)), must_match)
    # Real inputs would tie the search to the data and its preprocessing.
    seeded = Inputs(model=Export.read(info_path).model, samples=SeededSamples(items=(0,)))
    inputs, _ = next(seeded.batches(batch))
    module = open_model(onnx_path, info_path, batch, context)

    def tune(device: Device) -> _Outcome:
        require_probed_device(device)
        model = TunedModel(module, context, inputs, budget.searches, device)
        is_measured = not untimed and budget.seconds and budget.trials
        return _search(model, _digest(context.plan), store, budget if is_measured else None)

    search, chosen, untuned_seconds, whole, caveat = on_device(probed, tune)
    write_search_log(search, chosen, untuned_seconds, context, log_folder)
    notes += filter(None, [caveat])
    if budget.records and not chosen:
        notes.append("no tuning record fits its kernels, so they are untuned")
    for note in notes:
        terminal.warning("%s", note)
    choices, schedules = split_by_search(chosen)
    Choices(
        settings={**budget.model_dump(), **conditions, "batch": batch},
        kernels=len(search.tasks),
        tuned_kernels=len(chosen),
        choices={key: asdict(choice) for key, choice in choices.items()},
        schedules=schedules,
        whole_model=whole,
        notes=notes,
        records=[record.stored() for task in search.tasks for record in search.records(task)],
    ).write(choices_path)


def _search(model: TunedModel, passes: str, store: RecordStore, budget: Tuning | None) -> _Outcome:
    """Without a budget, the choices come from the records and the verdicts kept with them."""
    search, untuned_seconds = Search(model.tasks, store), None
    if budget and model.tasks:
        untuned_seconds = model.profile()
        search.run(budget)
    chosen = search.best()
    terminal.info(
        "%d of %d kernels tuned in %d trials", len(chosen), len(model.tasks), search.trials
    )
    changed = sorted((task.key, str(best)) for task, best in chosen.items() if best != task.rule)
    if not changed:
        return _Outcome(search, chosen, untuned_seconds, None)
    subject = _digest(model.operators), passes, _digest(changed)
    whole, note = (
        (_compare(model, chosen, store, subject), None) if budget else _recall(store, subject)
    )
    if whole:
        terminal.info("tuned takes %.3f of the untuned time; %s is kept", whole.ratio, whole.kept)
        if whole.kept == "untuned":
            chosen = {task: task.rule for task in chosen}
    return _Outcome(search, chosen, untuned_seconds, whole, note)


def _compare(
    model: TunedModel, chosen: dict[TuningTask, Candidate], store: RecordStore, subject: _Subject
) -> WholeModel:
    whole, (operators, passes, choices) = model.time_against_untuned(chosen), subject
    store.append_verdict(Verdict(model=operators, passes=passes, choices=choices, **dict(whole)))
    return whole


def _recall(store: RecordStore, subject: _Subject) -> tuple[WholeModel | None, str | None]:
    """The earlier comparison that decides, and a note where it was not of these very choices."""
    verdict = closest_verdict(store.verdicts, *subject)
    is_same = verdict and verdict.choices == subject[-1]
    if not verdict or (verdict.kept == "tuned" and not is_same):
        return None, "the records hold no timing of the whole model with these tuned kernels"
    note = "its kernels are untuned, as tuning last made the whole model slower"
    return WholeModel(**dict(verdict)), None if is_same else note


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
