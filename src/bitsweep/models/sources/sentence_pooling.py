"""The embedding that sentence-transformers makes of a Hugging Face encoder's tokens."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from bitsweep.results.task import StatedTask

_POOLINGS = {"mean": "mean", "cls": "cls", "max": "max", "lasttoken": "last"}
_POOLINGS |= {"mean_sqrt_len": "mean"}
"""The last differs from the mean only in the vector's length, which no cosine sees."""
_KEEP_DIRECTIONS = ("Transformer", "Pooling", "Normalize")


def sentence_task(name: str) -> tuple[StatedTask | None, tuple[str, ...]]:
    """The task, if the model is one of that library's, and notes."""
    if not (modules := _json(name, "modules.json")):
        return None, ()
    paths = {each["type"].rpartition(".")[2]: each["path"] for each in modules}
    stated = _json(name, f"{paths['Pooling']}/config.json") if "Pooling" in paths else None
    modes = _modes(stated or {})
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        return None, ("its pooling is not reproduced: state task.pooling for its recall",)
    options = {"output": "last_hidden_state", "pooling": _POOLINGS[modes[0]]}
    later = " and ".join(kind for kind in paths if kind not in _KEEP_DIRECTIONS)
    notes = (f"its embedding is taken before its {later} module, which is not exported",)
    return StatedTask(name="embedding", options=options), notes if later else ()


def _modes(config: dict[str, Any]) -> list[str]:
    """Later releases name them, and earlier ones have a switch for each."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    chosen = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    return [key[len("pooling_mode_") :].removesuffix("s").removesuffix("_token") for key in chosen]


def _json(name: str, file: str) -> Any:
    try:
        path = cached_file(name, file)
    except OSError:
        return None
    return json.loads(Path(path).read_bytes()) if path else None
