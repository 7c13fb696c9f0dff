"""The step that quantizes a mixed precision."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from bitsweep.data.inputs import Inputs
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.graph.reading import copy_of
from bitsweep.quantize.noise_sources import expose_scores, owners_of_noise
from bitsweep.quantize.plan import Plan, Width, Widths
from bitsweep.quantize.quantizer import save_quantized
from bitsweep.quantize.sensitivity import Noise, measure_noise, write_layer_table
from bitsweep.quantize.settings import Mixed, Precision
from bitsweep.results.quantization import MixedSearch, TriedWidths
from bitsweep.results.target import ProbedTarget
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import log, terminal
from bitsweep.tasks.metric import Metric
from bitsweep.tasks.table import task_of
from bitsweep.tasks.task import Task

_JUDGING_SHARE = 3
_EFFORT = 3
_WORTHWHILE = 0.95
"""A narrower kernel must be this much faster, or the gain may be noise."""

_Table = Sequence[Mapping[str, float]]
"""For each option, widest first, a figure by layer."""
Pick = tuple[int, ...]
"""An option for each layer."""


LayerTimer = Callable[[Plan, Sequence[Widths], Inputs, ProbedTarget], list[dict[str, float]]]
"""Gives the seconds of each layer at each of the options."""


def quantize_mixed(
    float_path: Path,
    calibration_path: Path,
    target_path: Path,
    precision: Precision,
    time_layers: LayerTimer,
    out_path: Path,
    table_path: Path,
    result_path: Path,
) -> None:
    if (mixed := precision.mixed) is None:
        raise ValueError("the precision is not mixed")
    probed, inputs = ProbedTarget.read(target_path), Inputs.read(calibration_path)
    task, threads = task_of(inputs.model)(inputs), probed.threads
    metric = _searched_metric(mixed, task, probed)
    # Rounding fits the images that it has seen, so others judge it.
    judging = inputs.only(lambda index: index % _JUDGING_SHARE == 0)
    fitting = inputs.only(lambda index: index % _JUDGING_SHARE > 0)
    plan = Plan(onnx.load(float_path), fitting, precision, threads)
    pairs = sorted(mixed.widths, reverse=True)
    options = [plan.widths(Width(*bits)) for bits in pairs]
    for layer in plan.layers:
        # Layer by layer, each covariance is factorized only once.
        for option in options:
            plan.quantized_layer(layer, option[layer.name])
    owners = owners_of_noise(plan)
    noises = [
        _by_layer(each, owners) for each in measure_noise(plan, options, judging, threads, _EFFORT)
    ]
    if mixed.aim == "latency":
        costs = time_layers(plan, options, judging, probed)
    else:
        costs = [
            {a.name: plan.weight_bytes(a, each[a.name]) for a in plan.layers} for each in options
        ]
    reference = _evidence(plan.model, task, judging, threads)

    def widths(pick: Pick) -> dict[str, Width]:
        return {a.name: options[i][a.name] for a, i in zip(plan.layers, pick, strict=True)}

    def loss(fitted: Plan, pick: Pick) -> float:
        return task.expected_loss(
            reference, _evidence(fitted.quantized(widths(pick)), task, judging, threads)
        )

    # Sixteen bits are slow, so they are used only if the limit cannot be kept without them.
    narrow = next((i for i, bits in enumerate(pairs) if max(bits) <= 8), 0)
    paths = (cheapening_picks(costs, noises, first) for first in dict.fromkeys([narrow, 0]))
    pick, tried = _search(paths, partial(loss, plan), mixed.limit)
    notes = []
    if tried[pick] > mixed.limit:
        best = f"the best model found may lose {tried[pick]:.2g}"
        notes.append(f"the limit of {mixed.limit:g} points cannot be met: {best}")
        terminal.warning("%s", notes[0])
    # With the widths settled, every input can go into the ranges and the rounding.
    final, chosen = Plan(onnx.load(float_path), inputs, precision, threads), widths(pick)
    if (refitted := loss(final, pick)) > max(mixed.limit, tried[pick]):
        log.info(
            "refitted, it may lose %.2f points, so the model that was judged is kept", refitted
        )
        final = plan
    write_layer_table(
        final, chosen, measure_noise(final, [chosen], judging, threads)[0], table_path
    )
    save_quantized(final, chosen, out_path)
    MixedSearch(
        settings=precision.model_dump(),
        metric=metric.name,
        limit_met=tried[pick] <= mixed.limit,
        expected_drop=tried[pick],
        notes=[*notes, *task.search_notes()],
        judged_on=judging.names,
        widths=list(pairs),
        costs=costs,
        sensitivities=noises,
        chosen=pick,
        tried=[TriedWidths(pick=each, expected_drop=drop) for each, drop in tried.items()],
    ).write(result_path)


def _searched_metric(mixed: Mixed, task: Task, probed: ProbedTarget) -> Metric:
    if not task.searched:
        raise BitsweepError(
            "A mixed precision limits the loss of top-1, and this model is no classifier. "
            "Sweep it with fixed precisions, and read their layers.csv."
        )
    if len(task.inputs) < 2:
        raise BitsweepError("A mixed precision needs two images or more. Raise calibration.count.")
    elsewhere = None if probed.is_this_cpu else "the target is not the CPU that runs the sweep"
    if (reason := elsewhere or probed.why_not_runnable()) and mixed.aim == "latency":
        raise BitsweepError(f"Kernels cannot be timed, because {reason}. Use mixed-size.")
    return task.searched


def _search(
    paths: Iterable[Sequence[Pick]], loss: Callable[[Pick], float], limit: float
) -> tuple[Pick, dict[Pick, float]]:
    """The cheapest pick that keeps the limit, or else the best, and the loss of each one tried."""
    tried: dict[Pick, float] = {}

    def keeps_limit(pick: Pick) -> bool:
        if pick not in tried:
            tried[pick] = loss(pick)
            terminal.info("model %d may lose %.2f points", len(tried), tried[pick])
        return tried[pick] <= limit

    found = next(filter(None, (last_that(keeps_limit, path) for path in paths)), None)
    return found or min(tried, key=tried.__getitem__), tried


def _by_layer(
    noises: Mapping[str, Noise], owners: Mapping[str, Collection[str]]
) -> dict[str, float]:
    """Narrowing a layer narrows the tensors that it owns, so their noise is its own."""
    found: dict[str, float] = {}
    for key, noise in noises.items():
        for layer in owners[key]:
            found[layer] = found.get(layer, 0) + noise.at_output
    return found


def _evidence(model: onnx.ModelProto, task: Task, inputs: Inputs, threads: int) -> np.ndarray:
    model = copy_of(model)
    model.graph.output.insert(0, model.graph.output.pop(inputs.model.answer_output))
    expose_scores(model.graph)
    runner = OnnxRuntime(model.SerializeToString(), threads, optimize=False)
    return np.concatenate([task.evidence(runner.run(x), count) for x, count in inputs.batches()])


def cheapening_picks(costs: _Table, noises: _Table, first: int) -> list[Pick]:
    """From option `first` in every layer to the cheapest, one layer's change at a time.

    The changes that add the least noise for the cost that they save come first.
    """
    changes = []
    for layer, name in enumerate(costs[0]):
        current, rank = first, 0.0
        for option in range(first + 1, len(costs)):
            if costs[option][name] < _WORTHWHILE * costs[current][name]:
                added = noises[option][name] - noises[current][name]
                rank = max(rank, added / (costs[current][name] - costs[option][name]))
                changes.append((rank, option, layer))
                current = option
    picks = [(first,) * len(costs[0])]
    for _, option, layer in sorted(changes):
        picks.append((*picks[-1][:layer], option, *picks[-1][layer + 1 :]))
    return picks


def last_that(keeps_limit: Callable[[Pick], bool], picks: Sequence[Pick]) -> Pick | None:
    """By bisection, as each pick is noisier than the one before."""
    count = bisect_left(picks, True, key=lambda pick: not keeps_limit(pick))
    return picks[count - 1] if count else None
