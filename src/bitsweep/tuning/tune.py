"""The tune step: profiles a model, searches its kernels, and keeps what makes the whole faster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from bitsweep.compiler.build import context_for, open_model
from bitsweep.compiler.kernels.layout import blocks_of
from bitsweep.compiler.pass_names import PassPlan
from bitsweep.datasets.inputs import Inputs
from bitsweep.files import read_result, write_result
from bitsweep.hardware import describe_hardware
from bitsweep.runtimes.device import Device, on_device
from bitsweep.runtimes.place import Place
from bitsweep.runtimes.remote_cpu import require_probed_device
from bitsweep.settings import Tuning
from bitsweep.steplog import terminal
from bitsweep.tuning.model import TunedModel, split_by_search
from bitsweep.tuning.notebook import write_notebook
from bitsweep.tuning.records import Candidate, RecordStore
from bitsweep.tuning.search import Search
from bitsweep.tuning.task import Task


class _Outcome(NamedTuple):
    search: Search
    chosen: dict[Task, Candidate]
    untuned_seconds: float | None
    whole_model: dict[str, Any] | None


def tune_model(
    onnx_path: Path,
    info_path: Path,
    inputs_path: Path,
    target_path: Path,
    passes: Sequence[str] | PassPlan,
    batch: int,
    budget: Tuning,
    store_folder: Path,
    code_key: str,
    choices_path: Path,
    notebook_folder: Path,
) -> None:
    """Records are reused while `code_key`, which identifies the kernel generators, is the same."""
    place, context = Place.read(target_path), context_for(read_result(target_path), passes)
    untimed = place.not_timed()
    if untimed:
        terminal.info("nothing is measured, because %s", untimed["reason"])
        place = Place(absent=untimed["reason"])
    conditions = _conditions(Place.read(target_path), code_key)
    store = RecordStore(store_folder, conditions)
    # What cannot run here is built for the machine that its records come from.
    must_match = ["target", "threads"] + ["cpu"] * (not untimed)
    notes = store.consult([Path(each) for each in budget.records], must_match)
    inputs, _ = next(Inputs.read(inputs_path).batches(batch))
    module = open_model(onnx_path, info_path, batch, context)

    def tune(device: Device) -> _Outcome:
        require_probed_device(device)
        device.use_threads(context.threads)
        model = TunedModel(module, context, inputs, budget.searches, device)
        return _search(
            model, store, budget if not untimed and budget.seconds and budget.trials else None
        )

    with blocks_of(context.block):
        search, chosen, untuned_seconds, whole = on_device(place, tune)
        write_notebook(search, chosen, untuned_seconds, context.target, notebook_folder)
    if budget.records and not chosen:
        notes.append("no tuning record fits its kernels, so they are untuned")
    for note in notes:
        terminal.warning("%s", note)
    choices, schedules = split_by_search(chosen)
    result = {
        "kernels": len(search.tasks),
        "tuned_kernels": len(chosen),
        "choices": {key: asdict(choice) for key, choice in choices.items()},
        "schedules": schedules,
        "whole_model": whole,
        "notes": notes,
        "records": [asdict(record) for task in search.tasks for record in search.records(task)],
    }
    write_result(choices_path, {**budget.model_dump(), **conditions, "batch": batch}, result)


def _conditions(place: Place, code_key: str) -> dict[str, Any]:
    hardware = place.device or describe_hardware()
    return {
        "cpu": [
            hardware["cpu_id"],
            *hardware["vector_features"],
            *filter(None, [hardware.get("gpu")]),
        ],
        "target": {**place.llvm, "cuda": place.cuda} if place.cuda else place.llvm,
        "threads": place.threads,
        "code": code_key,
    }


def _search(model: TunedModel, store: RecordStore, budget: Tuning | None) -> _Outcome:
    """Without a budget, the choices come from the records alone."""
    search, untuned_seconds, whole = Search(model.tasks, store), None, None
    if budget and model.tasks:
        untuned_seconds = model.profile()
        search.run(budget)
    chosen = search.best()
    terminal.info(
        "%d of %d kernels tuned in %d trials", len(chosen), len(model.tasks), search.trials
    )
    if budget and any(candidate != task.rule for task, candidate in chosen.items()):
        whole = model.time_against_untuned(chosen)
        whole["kept"] = "tuned" if whole["ratio"] < 1 else "untuned"
        terminal.info(
            "tuned takes %.3f of the untuned time; %s is kept", whole["ratio"], whole["kept"]
        )
        if whole["kept"] == "untuned":
            chosen = {task: task.rule for task in chosen}
    return _Outcome(search, chosen, untuned_seconds, whole)
