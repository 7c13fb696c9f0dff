"""A model's tokenizer, in the tokenizers library's JSON, and how it is set to pad and cut."""

from pathlib import Path
from typing import Any

from bitsweep.data.sentences.settings import TextOptions
from bitsweep.data.tokens import length_range
from bitsweep.models.pretrained_files import load_tokenizer, saved_json, tokenizer_json
from bitsweep.results.model import ModelInfo
from bitsweep.support.errors import BitsweepError, missing_extra
from bitsweep.support.files import installed_version
from bitsweep.support.steplog import last_line

TOKENIZER_FILE = "tokenizer.json"
_SETTINGS_FILE, _MODEL_FILE = "tokenizer_config.json", "config.json"
_BESIDE = (_SETTINGS_FILE, _MODEL_FILE, "special_tokens_map.json", "added_tokens.json")
_PADS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>", "<|padding|>", "<|endoftext|>")


def tokenizer_file(name: str) -> Path:
    return Path(name, TOKENIZER_FILE) if Path(name).is_dir() else Path(name)


def tokenizer_files(file: Path) -> list[Path]:
    """The file, and those that transformers saved with it."""
    beside = map(file.with_name, _BESIDE) if file.name == TOKENIZER_FILE else ()
    return [file, *filter(Path.is_file, beside)]


def tokenizer_of(model: ModelInfo, brought: str | None) -> str | None:
    """The one that its task names, or else its library's."""
    if not (name := TextOptions.of(model.task).tokenizer):
        return brought
    if not installed_version("transformers"):
        raise missing_extra("transformers", "Tokenizers")
    try:
        if name.startswith("hf:"):
            return _from_transformers(load_tokenizer(name[3:]), name[3:])
        return _from_file(tokenizer_file(name))
    except BitsweepError:
        raise
    # The tokenizers library raises no class of its own.
    except Exception as error:
        raise BitsweepError(
            f"task.tokenizer: {name} could not be loaded ({last_line(error)}). Give hf:NAME, or a "
            f"{TOKENIZER_FILE} in a folder of its own."
        ) from error


def _from_file(file: Path) -> str:
    from tokenizers import Tokenizer

    beside, folder = {path.name for path in tokenizer_files(file)}, str(file.parent)
    if _SETTINGS_FILE in beside:
        return _from_transformers(load_tokenizer(folder), folder)
    tokenizer = Tokenizer.from_file(str(file))
    pad_id = _graphs_pad_id(folder) if _MODEL_FILE in beside else None
    if pad_id is not None:
        pad = {"pad_id": pad_id, "pad_token": tokenizer.id_to_token(pad_id) or ""}
        tokenizer.enable_padding(**(tokenizer.padding or {}) | pad)
    return str(tokenizer.to_str())


def _from_transformers(tokenizer: Any, name: str) -> str:
    pad_ids = (_graphs_pad_id(name), tokenizer.pad_token_id, tokenizer.eos_token_id)
    pad_id = next((token for token in pad_ids if token is not None), None)
    return tokenizer_json(tokenizer, pad_id, tokenizer.padding_side)


def _graphs_pad_id(name: str) -> int | None:
    """A graph that looks for its padding among the ids looks for the one in the model's config."""
    pad_id = (saved_json(name, _MODEL_FILE) or {}).get("pad_token_id")
    return pad_id if isinstance(pad_id, int) and pad_id >= 0 else None


def plain_tokenizer(saved: str) -> Any:
    """It neither pads nor cuts."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(saved)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def fitted_tokenizer(model: ModelInfo, saved: str) -> Any:
    """Set to cut and pad to the model's length. The saved sides and pad token are kept."""
    from tokenizers import Tokenizer

    tokenizer, (shortest, longest) = Tokenizer.from_str(saved), length_range(model)
    side = (tokenizer.truncation or {}).get("direction", "right")
    tokenizer.enable_truncation(longest, direction=side)
    lengths = {"length": longest if shortest == longest else None, "pad_to_multiple_of": None}
    tokenizer.enable_padding(**(tokenizer.padding or _default_padding(tokenizer)) | lengths)
    return tokenizer


def _default_padding(tokenizer: Any) -> dict[str, Any]:
    known = (token for token in _PADS if tokenizer.token_to_id(token) is not None)
    if token := next(known, None):
        return {"pad_id": tokenizer.token_to_id(token), "pad_token": token}
    return {"pad_id": 0, "pad_token": tokenizer.id_to_token(0) or ""}


def shipped_tokenizer(model: ModelInfo, brought: str | None) -> tuple[ModelInfo, str | None]:
    """What a library keeps: the tokenizer as it scores, and a model that names no path to it."""
    if not (saved := tokenizer_of(model, brought)):
        return model, None
    tokenizer = plain_tokenizer(saved) if model.text == "causal" else fitted_tokenizer(model, saved)
    if model.task and TextOptions.of(model.task).tokenizer:
        options = model.task.options | {"tokenizer": TOKENIZER_FILE}
        task = model.task.model_copy(update={"options": options})
        model = model.model_copy(update={"task": task})
    return model, str(tokenizer.to_str())
