"""The step that quantizes a mixed precision."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod
from pathlib import Path

import numpy as np
import onnx

from bitsweep.compiler.build import context_for
from bitsweep.compiler.pass_names import OPTIONAL_PASSES
from bitsweep.datasets.inputs import Inputs
from bitsweep.errors import BitsweepError
from bitsweep.files import read_result, write_result
from bitsweep.measure.judging import is_known_classifier
from bitsweep.mixed.expected_drop import as_logits, expected_drop
from bitsweep.mixed.layer_times import time_layers
from bitsweep.models.editing import copy_of
from bitsweep.quantize.noise_sources import expose_scores, owners_of_noise
from bitsweep.quantize.plan import Plan, Width
from bitsweep.quantize.quantizer import save_quantized
from bitsweep.quantize.sensitivity import Noise, measure_noise, write_layer_table
from bitsweep.runtimes.onnx_runtime import OnnxRuntime
from bitsweep.runtimes.place import Place
from bitsweep.settings import Mixed, Precision
from bitsweep.steplog import log, terminal

_JUDGING_SHARE = 3
_EFFORT = 3
_WORTHWHILE = 0.95
"""A narrower kernel must be this much faster, or the gain may be noise."""

_Table = Sequence[Mapping[str, float]]
"""For each option, widest first, a figure by layer."""
Pick = tuple[int, ...]
"""An option for each layer."""


def quantize_mixed(
    float_path: Path,
    calibration_path: Path,
    target_path: Path,
    precision: Precision,
    out_path: Path,
    table_path: Path,
    result_path: Path,
) -> None:
    if precision.mixed is None:
        raise ValueError("the precision is not mixed")
    mixed, probed = precision.mixed, read_result(target_path)
    threads, inputs = probed["threads"], Inputs.read(calibration_path)
    place = Place.read(target_path)
    elsewhere = None if place.is_this_cpu else "the target is not the CPU that runs the sweep"
    _require_possible(mixed, inputs, elsewhere or place.why_not_runnable())
    # Rounding fits the images that it has seen, so others judge it.
    judging = inputs.only(lambda index: index % _JUDGING_SHARE == 0)
    fitting = inputs.only(lambda index: index % _JUDGING_SHARE > 0)
    plan = Plan(onnx.load(float_path), fitting, precision, threads)
    pairs = sorted(mixed.widths, reverse=True)
    options = [plan.widths(Width(*bits)) for bits in pairs]
    for layer in plan.layers:
        # Layer by layer, each covariance is factorized only once.
        for option in options:
            plan.narrow_layer(layer, option[layer.name])
    noises = measure_noise(plan, options, judging, threads, _EFFORT)
    if mixed.aim == "latency":
        costs = time_layers(plan, options, judging, context_for(probed, OPTIONAL_PASSES))
    else:
        costs = [
            {a.name: plan.weight_bytes(a, each[a.name]) for a in plan.layers} for each in options
        ]
    owners = owners_of_noise(plan)
    sensitivities = [_by_layer(each, owners) for each in noises]
    reference = _logits(plan.model, judging, threads)
    tried: dict[Pick, float] = {}

    def widths(pick: Pick) -> dict[str, Width]:
        return {a.name: options[i][a.name] for a, i in zip(plan.layers, pick, strict=True)}

    def keeps_limit(pick: Pick) -> bool:
        if pick not in tried:
            logits = _logits(plan.quantized(widths(pick)), judging, threads)
            tried[pick] = expected_drop(reference, logits)
            terminal.info("model %d may lose %.2f points", len(tried), tried[pick])
        return tried[pick] <= mixed.limit

    # Sixteen bits are slow, so they are used only if the limit cannot be kept without them.
    narrow = next((i for i, bits in enumerate(pairs) if max(bits) <= 8), 0)
    paths = (cheapening_picks(costs, sensitivities, first) for first in dict.fromkeys([narrow, 0]))
    pick, notes = next(filter(None, (last_that(keeps_limit, path) for path in paths)), None), []
    if pick is None:
        pick = min(tried, key=tried.__getitem__)
        notes.append(
            f"the limit of {mixed.limit:g} points cannot be met: the best model found may lose "
            f"{tried[pick]:.2g}"
        )
        terminal.warning("%s", notes[0])
    if not is_known_classifier(inputs) and inputs.labels is None:
        notes.append("its widths keep a limit on top-1, but nothing shows that it has classes")
    chosen = widths(pick)
    # With the widths settled, every input can go into the ranges and the rounding.
    final = Plan(onnx.load(float_path), inputs, precision, threads)
    final_drop = expected_drop(reference, _logits(final.quantized(chosen), judging, threads))
    if final_drop > max(mixed.limit, tried[pick]):
        log.info(
            "refitted, it may lose %.2f points, so the model that was judged is kept", final_drop
        )
        final = plan
    write_layer_table(
        final, chosen, measure_noise(final, [chosen], judging, threads)[0], table_path
    )
    save_quantized(final, chosen, out_path)
    result = {
        "limit_met": tried[pick] <= mixed.limit,
        "expected_drop": tried[pick],
        "notes": notes,
        "judged_on": judging.names,
        "widths": pairs,
        "costs": costs,
        "sensitivities": sensitivities,
        "chosen": pick,
        "tried": [{"pick": each, "expected_drop": drop} for each, drop in tried.items()],
    }
    write_result(result_path, precision.model_dump(), result)


def _require_possible(mixed: Mixed, inputs: Inputs, unrunnable: str | None) -> None:
    if not inputs.model.classes:
        raise BitsweepError(
            "A mixed precision limits the loss of top-1, and this model is no classifier. "
            "Sweep it with fixed precisions, and read their layers.csv."
        )
    if len(inputs) < 2:
        raise BitsweepError("A mixed precision needs two images or more. Raise calibration.count.")
    if unrunnable and mixed.aim == "latency":
        raise BitsweepError(f"Kernels cannot be timed, because {unrunnable}. Use mixed-size.")


def _by_layer(
    noises: Mapping[str, Noise], owners: Mapping[str, Collection[str]]
) -> dict[str, float]:
    """Narrowing a layer narrows the tensors that it owns, so their noise is its own."""
    found: dict[str, float] = {}
    for key, noise in noises.items():
        for layer in owners[key]:
            found[layer] = found.get(layer, 0) + noise.at_output
    return found


def _logits(model: onnx.ModelProto, inputs: Inputs, threads: int) -> np.ndarray:
    model, info = copy_of(model), inputs.model
    model.graph.output.insert(0, model.graph.output.pop(info.answer_output))
    expose_scores(model.graph)
    runner, rows = OnnxRuntime(model.SerializeToString(), threads, optimize=False), []
    shape = (info.fixed_batch or 1, info.classes or 1)
    for arrays, count in inputs.batches():
        fitting = [y for y in runner.run(arrays) if y.dtype.kind == "f" and y.size == prod(shape)]
        if not fitting:
            raise BitsweepError(
                f"A mixed precision needs the {info.classes} scores behind the model's answer. "
                "Export the model with them as an output."
            )
        rows.append(fitting[0].reshape(shape)[:count])
    return as_logits(np.concatenate(rows))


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
