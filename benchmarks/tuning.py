"""What the tuner's time buys, on the sweep's first combination.

    python benchmarks/tuning.py models=[resnet50] precisions=[fp32] --seconds 300 1200

One search, with no earlier records, is stopped at each of these times to build a library. With
--poor-start it begins from the cost model's worst choices. All are then timed against O3.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import common
import tvm

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.build import context_for, open_model
from bitsweep.compiler.emit.vm import build
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.settings import Latency
from bitsweep.measure.together import time_in_turns
from bitsweep.results.target import ProbedTarget
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.workflow import paths
from bitsweep.tuning.model import TunedModel, split_by_search
from bitsweep.tuning.records import RecordStore
from bitsweep.tuning.search import Search
from bitsweep.tuning.settings import Tuning

_UNLIMITED = 10**6


def export(module: tvm.IRModule, context: Context, choices: dict, path: Path) -> Path:
    build(module, replace(context, tuned=choices)).export_library(str(path))
    return path


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seconds", type=float, nargs="+", default=[300, 1200])
    parser.add_argument("--poor-start", action="store_true")
    arguments = parser.parse_args()
    overrides = [*arguments.overrides, "passes=[tuned]"]
    sweep = resolve_sweep(overrides)
    row = sweep.rows()[0]
    probe, check = (row.path(step.output) for step in (paths.PROBE, paths.CHECK))
    common.build(overrides, [row.source_onnx(), probe, check])
    context = context_for(ProbedTarget.read(Path(probe)), sweep.pass_list(row.passes))

    started, inputs = time.monotonic(), common.sample_inputs(row)
    module = open_model(Path(row.source_onnx()), Path(row.path(paths.MODEL_INFO)), row.batch)
    libraries = {"O3": export(module, context, {}, scratch / "O3.so")}
    print(f"{row.model} {row.precision} compiles untuned in {time.monotonic() - started:.0f} s\n")
    model = TunedModel(module, context, inputs, ["generators"])
    if arguments.poor_start:
        context = replace(context, tuned={task.key: task.choices[-1] for task in model.tasks})
        libraries["poor start"] = export(module, context, context.tuned, scratch / "poor.so")
        model = TunedModel(module, context, inputs, ["generators"])
    model.profile()
    store = RecordStore(scratch, {}, context.backend.stored_choice)
    search, spent = Search(model.tasks, store), 0.0
    for seconds in sorted(arguments.seconds):
        search.run(Tuning(seconds=seconds - spent, trials=_UNLIMITED))
        spent, choices = seconds, {**context.tuned, **split_by_search(search.best())[0]}
        name = f"{seconds:g} s, {search.trials} trials"
        libraries[name] = export(module, context, choices, scratch / f"{seconds:g}.so")

    artifacts = [Artifact("tvm", path, row.batch) for path in libraries.values()]
    timings = time_in_turns(artifacts, inputs, context.threads, Latency(rounds=60, seconds=10))
    common.print_row("library", "ms", "speed against O3", "against the last")
    common.print_row(*["---"] * 4)
    for name, timing in zip(libraries, timings, strict=True):
        ratios = (f"{timing.speedup_over(other):.3f}" for other in (timings[0], timings[-1]))
        common.print_row(name, timing.statistics()["median_ms"], *ratios)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
