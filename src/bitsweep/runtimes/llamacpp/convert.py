"""The step that makes a model's GGUF file, with llama.cpp's own converter and quantizer."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from bitsweep.models.settings import Model
from bitsweep.runtimes.llamacpp.build import bridge, built, failure
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import atomically
from bitsweep.support.steplog import log
from bitsweep.targets.toolchain import run_tool

_TYPES = {"F16": 1, "Q4_0": 2, "Q8_0": 7, "BF16": 32}


def write_gguf(model: Model, kind: str, has_wide_edges: bool, path: Path) -> None:
    """`kind` is F32, or one of `_TYPES`."""
    log.info("llama.cpp's format is %s", kind)
    with atomically(path) as partial, tempfile.TemporaryDirectory() as scratch:
        _save(model, saved := Path(scratch, "model"))
        floats = partial if kind == "F32" else Path(scratch, "model.gguf")
        converter = built() / "convert_hf_to_gguf.py"
        try:
            run_tool([sys.executable, converter, saved, "--outtype", "f32", "--outfile", floats])
        except BitsweepError as error:
            raise BitsweepError(f"llama.cpp cannot convert the model. {error}") from error
        files = map(os.fsencode, (floats, partial))
        if kind != "F32" and bridge().bridge_quantize(*files, _TYPES[kind], has_wide_edges):
            raise failure(f"quantize the model to {kind}")


def _save(model: Model, folder: Path) -> None:
    """Afresh, so that a checkpoint or seeded weights are the ones that are converted."""
    import transformers

    from bitsweep.models.sources.create import create

    if (source := create(model)).text != "causal":
        raise BitsweepError("llama.cpp is a baseline only for causal language models.")
    network: Any = source.module.network
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name := model.name_in_library).save_pretrained(
        folder
    )
    options: Any = {"_raise_exceptions_for_missing_entries": False}
    if pieces := transformers.utils.cached_file(name, "tokenizer.model", **options):
        shutil.copy(pieces, folder)
