"""From overrides to a sweep in which every name, path and data set has been checked."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from functools import partial
from math import prod
from pathlib import Path

from bitsweep.compiler.pass_names import PassPlan
from bitsweep.errors import ConfigError, missing_extra
from bitsweep.files import fingerprint, installed_version, record_files
from bitsweep.hardware import physical_cores
from bitsweep.settings import library_of
from bitsweep.sweep.bundle import bundle_root
from bitsweep.sweep.compose import Composed, compose_config
from bitsweep.sweep.model_names import absolute, resolve_models
from bitsweep.sweep.pass_lists import resolve_pass_list, with_users_code
from bitsweep.sweep.paths import TUNING_RECORDS
from bitsweep.sweep.schema import Axes, Config, Sweep, require_known
from bitsweep.sweep.splits import read_setting, resolve_splits


def resolve_sweep(overrides: Sequence[str]) -> Sweep:
    """Reads ./config over the bundled configuration. Paths are relative to the current folder."""
    composed = compose_config([bundle_root() / "config", Path("config")], overrides)
    config = composed.config
    _require_size(config)
    passes, plans = _pass_lists(composed)
    names, models = resolve_models(config.models, composed.models, config.shapes)
    for name in names:
        if data := models[name].data:
            own = resolve_splits(config, data, f"config/model/{name}.yaml: data")
            models[name] = models[name].model_copy(update={"splits": own})
    threads = config.threads or physical_cores()
    places = tuple(map(absolute, config.tuning.records))
    named = [
        f for p in places for f in read_setting("tuning.records", partial(record_files, Path(p)))
    ]
    # The sweep's own records grow as it tunes, and would rerun it every time.
    foreign = [file for file in named if file.resolve().parent != Path(TUNING_RECORDS).resolve()]
    sweep = Sweep(
        axes=Axes(
            **{
                **config.model_dump(include=set(Axes.model_fields)),
                "models": names,
                "passes": passes,
            }
        ),
        models=models,
        targets={
            name: target.model_copy(update={"threads": target.threads or config.threads})
            for name, target in composed.targets.items()
        },
        precisions=composed.precisions,
        pass_lists=plans,
        bases={name: each.base for name, each in composed.pass_lists.items() if each.base},
        splits=resolve_splits(config),
        threads=threads,
        tuning=config.tuning.model_copy(update={"records": places}),
        record_fingerprints=tuple(map(fingerprint, foreign)),
        latency=config.latency,
        command=_command(overrides, config),
        **config.model_dump(include={"report", "label", "dump_ir", "timeout"}),
    )
    sweep.rows()  # Refuses unknown names.
    _require_extras(sweep)
    return sweep


def _require_size(config: Config) -> None:
    axes = config.models, config.targets, config.precisions, config.passes, config.batches
    if (count := prod(map(len, axes))) > config.max_combinations:
        raise ConfigError(
            f"The sweep has {count} combinations ({' x '.join(str(len(a)) for a in axes)}), and "
            f"max_combinations is {config.max_combinations}. Shorten a list, or raise that key."
        )


def _require_extras(sweep: Sweep) -> None:
    if "openvino" in sweep.axes.baselines and not installed_version("openvino"):
        raise ConfigError(str(missing_extra("openvino", "OpenVINO baselines")))
    is_needed = any(library_of(sweep.model(name).source) == "hf" for name in sweep.axes.models)
    if is_needed and not installed_version("transformers"):
        raise ConfigError(str(missing_extra("transformers", "hf: models")))


def _pass_lists(composed: Composed) -> tuple[list[str], dict[str, PassPlan]]:
    """The chosen names, and all plans. A user's kernel brings its base, to be timed against."""
    plans = {name: resolve_pass_list(name, composed.pass_lists) for name in composed.pass_lists}
    chosen = []
    for name in composed.config.passes:
        require_known("passes", name, plans)
        has_kernel = any(extra.level == "kernel" for extra in plans[name].extras)
        chosen += (
            [base, name] if has_kernel and (base := composed.pass_lists[name].base) else [name]
        )
    return chosen, plans | {name: with_users_code(name, plans[name]) for name in chosen}


def _command(overrides: Sequence[str], config: Config) -> str:
    """The same for any order of the overrides, and with what the environment gave."""
    by_key = {each.partition("=")[0].lstrip("+~"): each for each in overrides}
    if config.dataset.path:
        by_key.setdefault("dataset.path", f"dataset.path={config.dataset.path}")
    return shlex.join(["bitsweep", "run", *(by_key[key] for key in sorted(by_key))])
