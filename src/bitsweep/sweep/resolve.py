"""From overrides to a sweep in which every name, path and data set has been checked."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bitsweep.compiler.pass_names import OPTIONAL_PASSES
from bitsweep.errors import ConfigError
from bitsweep.files import fingerprint, record_files
from bitsweep.hardware import physical_cores
from bitsweep.settings import PassList
from bitsweep.sweep.bundle import bundle_root
from bitsweep.sweep.compose import compose_config
from bitsweep.sweep.model_names import absolute, resolve_models
from bitsweep.sweep.paths import TUNING_RECORDS
from bitsweep.sweep.schema import Axes, Sweep, require_known
from bitsweep.sweep.splits import read_setting, resolve_splits


def resolve_sweep(overrides: Sequence[str]) -> Sweep:
    """Reads ./config over the bundled configuration. Paths are relative to the current folder."""
    composed = compose_config([bundle_root() / "config", Path("config")], overrides)
    config = composed.config
    for name, pass_list in composed.pass_lists.items():
        _check_passes(f"config/pass_list/{name}.yaml: passes", pass_list)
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
        axes=Axes(**{**config.model_dump(include=set(Axes.model_fields)), "models": names}),
        models=models,
        targets={
            name: target.model_copy(update={"threads": target.threads or threads})
            for name, target in composed.targets.items()
        },
        precisions=composed.precisions,
        pass_lists=composed.pass_lists,
        splits=resolve_splits(config),
        threads=threads,
        tuning=config.tuning.model_copy(update={"records": places}),
        record_fingerprints=tuple(map(fingerprint, foreign)),
        latency=config.latency,
    )
    sweep.rows()  # Refuses unknown names.
    return sweep


def _check_passes(where: str, pass_list: PassList) -> None:
    for name in pass_list.passes:
        require_known(where, name, OPTIONAL_PASSES)
    ordered = tuple(name for name in OPTIONAL_PASSES if name in pass_list.passes)
    if pass_list.passes != ordered:
        raise ConfigError(f"{where}: each runs once, in this order: {', '.join(ordered)}.")
