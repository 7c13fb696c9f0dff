"""From the entries of `models` to named, fingerprinted sources."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from bitsweep.models.dynamic_shapes import largest
from bitsweep.models.settings import Model, library_of
from bitsweep.results.model import require_size
from bitsweep.support.errors import BitsweepError, ConfigError, nearest, require_known
from bitsweep.support.files import fingerprint
from bitsweep.support.user_code import code_state
from bitsweep.sweep.config.schema import ResolvedModel
from bitsweep.sweep.config.stated_task import resolve_task

_HUGGING_FACE_INPUTS = ("input", "input_ids", "attention_mask", "token_type_ids")
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_Shapes = Mapping[str, dict[str, tuple[int | str, ...]]]


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def resolve_models(
    entries: Sequence[str], catalog: Mapping[str, Model], shapes: _Shapes
) -> tuple[tuple[str, ...], dict[str, ResolvedModel]]:
    """The names of the chosen models, and every model by name."""
    listed = [entry for entry in entries if entry in catalog]
    sources = {entry: _source(entry, catalog) for entry in entries if entry not in catalog}
    names = _names(list(dict.fromkeys(sources.values())), listed)
    chosen = tuple(dict.fromkeys(names[sources[e]] if e in sources else e for e in entries))
    models = {**catalog, **{name: Model(source=source) for source, name in names.items()}}
    for name in shapes:
        require_known("shapes", name, models)
    return chosen, {
        name: _resolve(name, model, shapes.get(name, {}), name in chosen)
        for name, model in models.items()
    }


def require_input_size(name: str, model: ResolvedModel, batches: Sequence[int]) -> None:
    """As far as the sizes are known before export, which checks the rest."""
    shapes: dict[str, Sequence[int | None]] = dict(model.declared_shapes)
    shapes |= {key: tensor.shape for key, tensor in (model.inputs or {}).items()}
    if model.layer:
        shapes["input"] = (1, *model.layer.input)
    if size := model.preprocessing.get("size"):
        # It has at least one channel.
        shapes[next(iter(shapes), "input")] = (1, 1, *size)
    try:
        require_size(shapes | largest(model.shapes), model.fixed_batch or max(batches))
    except BitsweepError as error:
        raise ConfigError(f"{name}: {error}") from error


def _source(entry: str, catalog: Mapping[str, Model]) -> str:
    if library_of(entry):
        return entry
    if entry.lower().endswith(".onnx"):
        return absolute(entry)
    if Path(entry).suffix.lower() in _CHECKPOINTS:
        raise ConfigError(
            f"models: {entry} holds weights, not a model. Export it to ONNX, or give it as the "
            "`checkpoint` of a `source` or `module` in a file under config/model/."
        )
    raise ConfigError(
        f"models: {entry!r} is unknown. The nearest is {nearest(entry, catalog)!r}. Give a name "
        "under config/model/, timm:NAME, torchvision:NAME, hf:NAME, or an .onnx file."
    )


def _names(sources: list[str], taken: list[str]) -> dict[str, str]:
    """A file is named by its stem, and by as many of its folders as tell it from the others."""

    def name(source: str, depth: int) -> str:
        is_named = library_of(source)
        parts = source.split(":", 1) if is_named else Path(source).with_suffix("").parts[1:]
        # Snakemake reads braces as wildcards.
        return re.sub(r"[/{}\x00-\x1f]|^\.", "_", "-".join(parts[-depth:]))

    depths = dict.fromkeys(sources, 1)
    for _ in range(max((source.count("/") for source in sources), default=0) + 2):
        names = {source: name(source, depth) for source, depth in depths.items()}
        uses = Counter([*taken, *names.values()])
        colliding = [source for source in sources if uses[names[source]] > 1]
        if not colliding:
            return names
        depths.update({source: depths[source] + 1 for source in colliding})
    raise ConfigError(f"models: {' and '.join(colliding)} would share a name. Rename one.")


def _resolve(
    name: str, model: Model, shapes: dict[str, tuple[int | str, ...]], is_chosen: bool
) -> ResolvedModel:
    resolved = ResolvedModel(
        **{key: getattr(model, key) for key in ("pretrained", "layer", "module", "inputs")},
        source=absolute(model.source) if model.is_file else model.source,
        preprocessing=model.preprocessing.model_dump(mode="json", exclude_unset=True),
        checkpoint=model.checkpoint and absolute(model.checkpoint),
        data=model.data and absolute(model.data),
        is_file=model.is_file,
        shapes=shapes,
        **resolve_task(name, model.task, is_chosen),
    )
    if model.layer and shapes:
        raise ConfigError(f"shapes.{name}: a layer's size is the key layer.input in its file.")
    if not model.is_file:
        inputs = _HUGGING_FACE_INPUTS if model.library == "hf" else model.inputs or ["input"]
        for key in shapes:
            require_known(f"shapes.{name}", key, inputs)
        return resolved.model_copy(update={"files": _torch_files(name, resolved, is_chosen)})
    if is_chosen and not os.path.isfile(resolved.source):
        raise ConfigError(f"models: the file {resolved.source} does not exist.")
    return _with_file_facts(name, resolved)


def _torch_files(name: str, model: ResolvedModel, is_chosen: bool) -> tuple[str, ...]:
    files = [Path(model.checkpoint)] if model.checkpoint else []
    if is_chosen and files and not files[0].is_file():
        raise ConfigError(f"config/model/{name}.yaml: checkpoint: {files[0]} does not exist.")
    folder = Path(model.source.removeprefix("hf:"))
    if library_of(model.source) == "hf" and folder.is_dir():
        # sentence-transformers keeps its pooling in a folder of its own.
        files += sorted(filter(Path.is_file, [*folder.glob("*"), *folder.glob("[!.]*/*")]))
    try:
        return (*map(fingerprint, files), *filter(None, [code_state(model.module)]))
    except BitsweepError as error:
        if is_chosen:
            raise ConfigError(f"config/model/{name}.yaml: module: {error}") from error
        return ()


def _with_file_facts(name: str, model: ResolvedModel) -> ResolvedModel:
    # Importing onnx takes a second, which a sweep of timm models can spare.
    from bitsweep.graph import onnx_file

    path = Path(model.source)
    try:
        graph = onnx_file.read_structure(path)
    except BitsweepError:
        # Its export fails with this message, and the other models go on.
        return model.model_copy(update={"files": (fingerprint(path),)})
    inputs = {v.name: tuple(onnx_file.declared_shape(v)) for v in onnx_file.real_inputs(graph)}
    for key in model.shapes:
        require_known(f"shapes.{name}", key, inputs)
    facts = {
        "files": tuple(map(fingerprint, [path, *onnx_file.external_files(graph, path)])),
        "declared_shapes": inputs,
        "fixed_batch": onnx_file.declared_batch(graph),
        "is_quantized": onnx_file.is_quantized(graph),
    }
    return model.model_copy(update=facts)
