"""NAME.json: what a program needs to feed an exported library and to read its outputs."""

import json
from pathlib import Path

from bitsweep.data.sentences.tokenizer import TOKENIZER_FILE
from bitsweep.results.library import LibraryInfo
from bitsweep.results.summary import SummaryRow

_OF_THE_MODEL = {"inputs", "outputs", "ranges", "task", "class_names", "chat", "revision"}
_ONLY_FOR_THE_REPORT = {"details", "examples", "remarks", "metrics", "inputs_key", "lacks_task"}


def write_description(info: LibraryInfo, row: SummaryRow | None, folder: Path, name: str) -> None:
    """There is no `row` for a library that was only compiled."""
    facts = info.model.model_dump(mode="json", include=_OF_THE_MODEL)
    facts |= info.model_dump(mode="json", include={"batch", "preprocessing", "decoder", "target"})
    facts["measured"] = row and row.model_dump(
        mode="json", exclude=_ONLY_FOR_THE_REPORT, exclude_none=True
    )
    (folder / f"{name}.json").write_text(json.dumps(facts, indent=1) + "\n")
    if info.tokenizer:
        (folder / TOKENIZER_FILE).write_text(info.tokenizer, encoding="utf-8")
