"""Composes the configuration with Hydra, and turns its errors into ones that name the fix."""

import os
import re
import reprlib
import tempfile
import textwrap
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from bitsweep.compiler.settings import PassList
from bitsweep.models.settings import Model
from bitsweep.quantize.settings import Precision
from bitsweep.support.errors import ConfigError, nearest, require_known
from bitsweep.support.limited_yaml import MOST_BYTES
from bitsweep.support.settings import Settings
from bitsweep.sweep.config.config_files import (
    bounded,
    bundle_root,
    config_files,
    read_config_file,
)
from bitsweep.sweep.config.float_layers import KEY as FLOAT_LAYERS
from bitsweep.sweep.config.overrides import quote_paths
from bitsweep.sweep.config.schema import Config
from bitsweep.targets.settings import Target

_Schema = TypeVar("_Schema", bound=Settings)
_CHOSEN_GROUPS = ("experiment", "dataset")
_UNREADABLE = "@"
"""No YAML. It stands for a file that was refused, so that Hydra fails on any use of it."""
_NO_NAME = re.compile(r"[{}\x00-\x1f\ud800-\udfff]")
"""Snakemake reads braces as wildcards, and the last are bytes that are no UTF-8."""
_HYDRAS_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError)
_LONGEST_CAUSE = 1000
_Errors = dict[str, ConfigError]
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


@dataclass(frozen=True)
class Composed:
    """`errors` holds the files that were left out, by names such as target/mine."""

    config: Config
    models: dict[str, Model]
    targets: dict[str, Target]
    precisions: dict[str, Precision]
    pass_lists: dict[str, PassList]
    errors: _Errors = field(default_factory=dict)


def compose_config(folders: Sequence[Path], overrides: Sequence[str]) -> Composed:
    """A file in a later folder replaces the one of the same name in an earlier folder."""
    with tempfile.TemporaryDirectory() as merged:
        root = Path(merged)
        errors = _copy_files(folders, root)
        with initialize_config_dir(merged, version_base="1.3"):
            with bounded("An override"):
                checked = [_check_override(quote_paths(override), root) for override in overrides]
            values = _with_passes(_compose("config", checked, errors), checked)
            config = validated(Config, values, "")

            def group(name: str, schema: type[_Schema]) -> dict[str, _Schema]:
                entries = {}
                for entry in _entries(root, name):
                    try:
                        entries[entry] = _entry(root, name, entry, schema, errors)
                    except ConfigError as error:
                        errors[f"{name}/{entry}"] = error
                return entries

            models, targets = group("model", Model), group("target", Target)
            precisions, lists = group("precision", Precision), group("pass_list", PassList)
            return Composed(config, models, targets, precisions, lists, errors)


def _with_passes(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Tuning seldom pays, so it is the default only for those who set one of its keys."""
    if values.get("passes", ()) is not None:
        return values
    bundled = OmegaConf.to_container(OmegaConf.load(bundle_root() / "config/config.yaml").tuning)
    is_named = any(override.lstrip("+").startswith("tuning") for override in overrides)
    return values | {"passes": ["tuned" if is_named or values.get("tuning") != bundled else "O3"]}


def _copy_files(folders: Sequence[Path], root: Path) -> _Errors:
    errors = {}
    files = {name: paths for folder in folders for name, paths in config_files(folder).items()}
    for name, paths in files.items():
        try:
            text = read_config_file(paths)
        except ConfigError as error:
            text, errors[name] = _UNREADABLE, error
        copy = root / f"{name}.yaml"
        if copy.parent.name == "experiment":
            # An experiment's keys are the sweep's own, with or without Hydra's header.
            text = f"# @package _global_\n{text}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, encoding="utf-8")
    return errors


def _entries(root: Path, group: str) -> list[str]:
    return sorted(path.stem for path in (root / group).glob("*.yaml"))


def _entry(root: Path, group: str, name: str, schema: type[_Schema], errors: _Errors) -> _Schema:
    values = _values(root, group, name, errors)
    if group == "precision":
        values = _with_layer_precisions(root, values, (name,), errors)
    return validated(schema, values, f"config/{group}/{name}.yaml: ")


def _values(root: Path, group: str, name: str, errors: _Errors) -> object:
    file = f"{group}/{name}.yaml"
    if error := errors.get(f"{group}/{name}"):
        raise error
    if found := _NO_NAME.search(name):
        raise ConfigError(f"config/{file}: a result's path cannot hold {found[0]!a}. Rename it.")
    values = _composed_entry(file, (root / file).read_text(encoding="utf-8"), errors)
    return values.get(group, values)


def _with_layer_precisions(
    root: Path, values: object, chain: tuple[str, ...], errors: _Errors
) -> object:
    """Each name under `layers` becomes that precision. `chain` holds the files that led here."""
    if not isinstance(values, dict) or not isinstance(values.get("layers"), dict):
        return values
    where = f"config/precision/{chain[-1]}.yaml: layers"

    @cache
    def named(name: str) -> Precision:
        require_known(where, name, _entries(root, "precision"))
        if name in chain:
            raise ConfigError(
                f"{where}: {' -> '.join([*chain, name])} is a cycle. Name a precision that does "
                "not lead back here."
            )
        stated = _values(root, "precision", name, errors)
        whole = _with_layer_precisions(root, stated, (*chain, name), errors)
        return validated(Precision, whole, f"config/precision/{name}.yaml: ")

    layers = {
        pattern: layer if isinstance(layer, dict) else named(str(layer))
        for pattern, layer in values["layers"].items()
    }
    return values | {"layers": layers}


def _composed_entry(file: str, text: str, errors: _Errors) -> dict[str, Any]:
    """Hydra takes long over each file, and most use none of its features."""
    if not any(mark in text for mark in ("defaults", "@package", "${")):
        # Hydra words the error, if there is one.
        with suppress(OmegaConfBaseException, yaml.YAMLError, AssertionError):
            if isinstance(values := OmegaConf.to_container(OmegaConf.create(text)), dict):
                return {file.partition("/")[0]: values}
    return _compose(file, [], errors)


def _compose(name: str, overrides: list[str], errors: _Errors) -> dict[str, Any]:
    where = f"config/{name.removesuffix('.yaml')}.yaml"
    chosen = [override for override in overrides if override.partition("=")[0] in _CHOSEN_GROUPS]
    with bounded(what := " with ".join([where, *chosen])):
        try:
            values = OmegaConf.to_container(compose(name, overrides), resolve=True)
        except _HYDRAS_ERRORS as error:
            cause = f"{error} {error.__cause__ or ''}".split("Config search path")[0]
            if "RecursionError" in cause:
                raise RecursionError from error
            refused = (
                refusal for file, refusal in errors.items() if f'/{file}.yaml", line' in cause
            )
            general = ConfigError(f"{where}: {textwrap.shorten(cause, _LONGEST_CAUSE)}")
            raise next(refused, general) from error
        if _characters(values) > MOST_BYTES:
            raise ConfigError(f"{what} grows past the limit of {MOST_BYTES:,} characters.")
    return typing.cast(dict[str, Any], values)


def _characters(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + sum(map(_characters, value)) if isinstance(value, list) else len(str(value))


def _nested_schema(annotation: object) -> type[Settings] | None:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(_nested_schema, typing.get_args(annotation))), None)


def _keys(schema: type[Settings]) -> Iterator[str]:
    for name, info in schema.model_fields.items():
        yield name
        # A precision's `layers` hold precisions.
        if (nested := _nested_schema(info.annotation)) and nested is not schema:
            yield from (f"{name}.{key}" for key in _keys(nested))


def _check_override(text: str, root: Path) -> str:
    quoting = """Write KEY=VALUE or KEY=[A,B], and quote odd text: 'models=["a, b.onnx"]'."""
    try:
        (override,) = OverridesParser.create().parse_overrides([text])
    except HydraException as error:
        raise ConfigError(
            f"The override {_BRIEF.repr(text)} cannot be parsed. {quoting}"
        ) from error
    key = override.key_or_group
    if override.is_sweep_override():
        raise ConfigError(f"{key}: several values need brackets. {quoting}")
    keys = (known for known in _keys(Config) if not known.startswith(f"{FLOAT_LAYERS}."))
    valid = [*keys, *_CHOSEN_GROUPS]
    if key not in valid and not key.startswith("shapes."):
        raise ConfigError(f"{key}: unknown key. The nearest is {nearest(key, valid)!r}.")
    if key in _CHOSEN_GROUPS and not override.is_delete():
        name, known = str(override.value()), _entries(root, key)
        if key == "dataset" and name not in known and os.path.exists(name):
            raise ConfigError(f"dataset: {name} is a path. Write dataset.path={name}.")
        require_known(key, name, known)
    # The schema has vouched for the key, so no file need list it.
    return text if key in _CHOSEN_GROUPS or text.startswith(("+", "~")) else f"++{text}"


def validated(schema: type[_Schema], values: object, where: str) -> _Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one go missing; the misspelling is the cause.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            message = f"unknown key. The nearest is {nearest(key, _keys(schema))!r}"
        elif problem["type"] == "missing":
            message = "this key is required"
        else:
            cause = problem["msg"].removeprefix("Value error, ")
            message = f"{cause} (got {_BRIEF.repr(problem['input'])})"
        raise ConfigError(f"{where}{key and key + ': '}{message}.") from error
