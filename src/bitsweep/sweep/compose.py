"""Composes the configuration with Hydra, and turns its errors into ones that name the fix."""

from __future__ import annotations

import os
import tempfile
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from bitsweep.errors import ConfigError
from bitsweep.files import read_typed_text
from bitsweep.settings import Model, PassList, Precision, Settings, Target
from bitsweep.sweep.overrides import quote_paths
from bitsweep.sweep.schema import Config, nearest, require_known

_Schema = TypeVar("_Schema", bound=Settings)
_CHOSEN_GROUPS = ("experiment", "dataset")


@dataclass(frozen=True)
class Composed:
    config: Config
    models: dict[str, Model]
    targets: dict[str, Target]
    precisions: dict[str, Precision]
    pass_lists: dict[str, PassList]


def compose_config(folders: Sequence[Path], overrides: Sequence[str]) -> Composed:
    """A file in a later folder replaces the one of the same name in an earlier folder."""
    with tempfile.TemporaryDirectory() as merged:
        root = Path(merged)
        for folder in folders:
            _copy_files(folder, root)
        with initialize_config_dir(merged, version_base="1.3"):
            checked = [_check_override(quote_paths(override), root) for override in overrides]

            def group(name: str, schema: type[_Schema]) -> dict[str, _Schema]:
                return {entry: _entry(root, name, entry, schema) for entry in _entries(root, name)}

            return Composed(
                validated(Config, _compose("config", checked), ""),
                group("model", Model),
                group("target", Target),
                group("precision", Precision),
                group("pass_list", PassList),
            )


def _copy_files(folder: Path, root: Path) -> None:
    for path in sorted([*folder.rglob("*.yml"), *folder.rglob("*.yaml")]):
        if path.name.startswith("."):
            continue
        text = read_typed_text(path)
        try:
            if yaml.safe_load(text) is None:
                raise ConfigError(f"{path} is empty. Fill it in or remove it.")
        except yaml.YAMLError as error:
            raise ConfigError(
                f"{path} is not valid YAML: {' '.join(str(error).split())}"
            ) from error
        if path.parent.name == "experiment":
            # An experiment's keys are the sweep's own, with or without Hydra's header.
            text = f"# @package _global_\n{text}"
        copy = root / path.relative_to(folder).with_suffix(".yaml")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, encoding="utf-8")


def _entries(root: Path, group: str) -> list[str]:
    return sorted(path.stem for path in (root / group).glob("*.yaml"))


def _entry(root: Path, group: str, name: str, schema: type[_Schema]) -> _Schema:
    file = f"{group}/{name}.yaml"
    values = _composed_entry(file, (root / file).read_text(encoding="utf-8"))
    return validated(schema, values.get(group, values), f"config/{group}/{name}.yaml: ")


def _composed_entry(file: str, text: str) -> dict[str, Any]:
    """Hydra takes long over each file, and most use none of its features."""
    if not any(mark in text for mark in ("defaults", "@package", "${")):
        # Hydra words the error, if there is one.
        with suppress(OmegaConfBaseException, yaml.YAMLError, AssertionError):
            if isinstance(values := OmegaConf.to_container(OmegaConf.create(text)), dict):
                return {file.partition("/")[0]: values}
    return _compose(file, [])


def _compose(name: str, overrides: list[str]) -> dict[str, Any]:
    try:
        return typing.cast(
            dict[str, Any], OmegaConf.to_container(compose(name, overrides), resolve=True)
        )
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        cause = " ".join(f"{error} {error.__cause__ or ''}".split("Config search path")[0].split())
        raise ConfigError(f"config/{name.removesuffix('.yaml')}.yaml: {cause}") from error


def _nested_schema(annotation: object) -> type[Settings] | None:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(_nested_schema, typing.get_args(annotation))), None)


def _keys(schema: type[Settings]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield name
        if nested := _nested_schema(field.annotation):
            yield from (f"{name}.{key}" for key in _keys(nested))


def _check_override(text: str, root: Path) -> str:
    quoting = """Write KEY=VALUE or KEY=[A,B], and quote odd text: 'models=["a, b.onnx"]'."""
    try:
        (override,) = OverridesParser.create().parse_overrides([text])
    except HydraException as error:
        raise ConfigError(f"The override {text!r} cannot be parsed. {quoting}") from error
    key = override.key_or_group
    if override.is_sweep_override():
        raise ConfigError(f"{key}: several values need brackets. {quoting}")
    valid = [*_keys(Config), *_CHOSEN_GROUPS]
    if key not in valid and not key.startswith("shapes."):
        raise ConfigError(f"{key}: unknown key. The nearest is {nearest(key, valid)!r}.")
    if key in _CHOSEN_GROUPS and not override.is_delete():
        name, known = str(override.value()), _entries(root, key)
        if key == "dataset" and name not in known and os.path.exists(name):
            raise ConfigError(f"dataset: {name} is a path. Write dataset.path={name}.")
        require_known(key, name, known)
    is_new_shape = key.startswith("shapes") and text.startswith("shapes")
    return f"++{text}" if is_new_shape else text


def validated(schema: type[_Schema], values: object, where: str) -> _Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A misspelt key also makes the right one go missing; the misspelling is the cause.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            message = f"unknown key. The nearest is {nearest(key, _keys(schema))!r}"
        elif problem["type"] == "missing":
            message = "this key is required"
        else:
            message = f"{problem['msg'].removeprefix('Value error, ')} (got {problem['input']!r})"
        raise ConfigError(f"{where}{key and key + ': '}{message}.") from error
