"""What a folder of sentence-transformers' makes of its model's tokens, as its modules.json says."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from bitsweep.models.pretrained_files import saved_json
from bitsweep.results.task import StatedTask
from bitsweep.support.errors import BitsweepError

_POOLINGS = {name: name for name in ("mean", "cls", "max", "mean_sqrt_len")} | {"lasttoken": "last"}
_REPRODUCED = ("Transformer", "Pooling", "Normalize")


class SentenceModules(NamedTuple):
    """The transformer lies in the `subfolder`. One that `is_pooled` gives an embedding."""

    subfolder: str = ""
    is_pooled: bool = False
    lowers_case: bool = False
    task: StatedTask | None = None
    notes: tuple[str, ...] = ()


def sentence_modules(name: str) -> SentenceModules:
    if not (paths := _module_paths(name)):
        return SentenceModules()

    def settings(module: str, file: str) -> dict[str, Any]:
        return saved_json(name, str(PurePosixPath(paths.get(module, ""), file))) or {}

    modules = SentenceModules(
        subfolder=paths.get("Transformer", ""),
        is_pooled="Pooling" in paths,
        lowers_case=bool(settings("Transformer", "sentence_bert_config.json").get("do_lower_case")),
        notes=_prompt_notes(name),
    )
    if not modules.is_pooled:
        return modules
    modes = _modes(settings("Pooling", "config.json"))
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        note = "its pooling is not reproduced: state task.pooling for its recall"
        return modules._replace(notes=(*modules.notes, note))
    options: dict[str, Any] = {"output": "last_hidden_state", "pooling": _POOLINGS[modes[0]]}
    if "Normalize" in paths:
        options["normalize"] = True
    return modules._replace(task=StatedTask(name="embedding", options=options))


def _module_paths(name: str) -> dict[str, str]:
    """Each module's folder, by its class."""
    listed = saved_json(name, "modules.json") or []
    try:
        paths = {str(module["type"]): str(module["path"]) for module in listed}
    except (KeyError, TypeError) as error:
        raise BitsweepError(
            f"The modules.json of {name} does not give each module's type and path. Restore it."
        ) from error
    for kind in paths:
        if not kind.startswith("sentence_transformers.") or kind.split(".")[-1] not in _REPRODUCED:
            raise BitsweepError(
                f"The modules.json of {name} lists {kind}, which bitsweep cannot run, so the "
                "library would not give this model's results. Export all its modules to one ONNX "
                "file, or wrap them as a `module`. For the transformer alone, give a copy of its "
                "folder without modules.json."
            )
    return {kind.split(".")[-1]: path for kind, path in paths.items()}


def _prompt_notes(name: str) -> tuple[str, ...]:
    config = saved_json(name, "config_sentence_transformers.json") or {}
    prompt = (config.get("prompts") or {}).get(config.get("default_prompt_name"))
    return (f"expects {prompt!r} before each text: put it in your texts",) if prompt else ()


def _modes(config: dict[str, Any]) -> list[str]:
    """Later releases name them, and earlier ones have a switch for each."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    chosen = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    return [key[len("pooling_mode_") :].removesuffix("s").removesuffix("_token") for key in chosen]
