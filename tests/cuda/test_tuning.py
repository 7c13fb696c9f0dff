"""The tuner's path for a GPU. The emulator's clock stands in for the GPU's."""

import numpy as np
import pytest

from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.device import Device
from bitsweep.tuning import model as tuned_model
from helpers.compiling import Machine, context_of, imported
from helpers.cuda import target, without_nvcc  # noqa: F401
from helpers.graphs import Builder
from helpers.precisions import bundled, quantized


@pytest.mark.usefixtures("without_nvcc")
def test_candidates_and_the_whole_model_are_checked_and_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned_model, "_COMPARISON_SECONDS", 0)
    rng, g = np.random.default_rng(0), Builder()
    x = g("Conv", g.input(["N", 16, 6, 6]), rng.normal(size=(16, 16, 3, 3)))
    y = g("Add", x, g("Conv", x, rng.normal(size=(16, 16, 1, 1))))
    source, given = quantized(g.model(y), tmp_path, bundled("bf16"))
    context, device = context_of(Machine(cuda="sm_90")), Device(ProbedTarget(**target()))
    model = tuned_model.TunedModel(imported(source), context, [given], ["generators"], device)
    assert model.profile() > 0 and len(model.tasks) == 2
    assert all(task.seconds > 0 for task in model.tasks)
    task = model.tasks[1]
    assert all(seconds > 0 for seconds in task.measure(task.choices[1:2]))
    assert model.time_against_untuned({task: task.choices[1]}).ratio > 0
