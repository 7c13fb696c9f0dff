"""What an ONNX file's metadata says of its model."""

import ast
from typing import Any

import onnx

_LONGEST_NAMES = 2**22
_UNREAD = "the `names` in its metadata are no list of classes, and are not used: set task.classes"


def metadata_facts(model: onnx.ModelProto) -> dict[str, Any]:
    """ModelInfo's fields. Ultralytics writes the classes' `names` as a Python literal."""
    text = next((entry.value for entry in model.metadata_props if entry.key == "names"), None)
    if text is None:
        return {}
    names = _class_names(text) if len(text) <= _LONGEST_NAMES else ()
    return {"class_names": names} if names else {"notes": (_UNREAD,)}


def _class_names(text: str) -> tuple[str, ...]:
    """From a list, or from a mapping of every index. Anything else gives none."""
    try:
        names = ast.literal_eval(text.strip())
        if isinstance(names, dict):
            by_index = {int(index): name for index, name in names.items()}
            names = [by_index[index] for index in range(len(names))]
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        return ()
    if not isinstance(names, list | tuple) or not all(isinstance(n, str | int) for n in names):
        return ()
    return tuple(str(name).strip() for name in names)
