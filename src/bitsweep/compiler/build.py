"""The compile step: an ONNX file to a library that needs only the TVM runtime."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.target import Target

from bitsweep.compiler.context import Context
from bitsweep.compiler.importer import import_onnx
from bitsweep.compiler.kernels.spec import Choice
from bitsweep.compiler.pipeline import lower
from bitsweep.description import append_description
from bitsweep.files import atomically, read_result, write_result
from bitsweep.models.info import ModelInfo
from bitsweep.models.normal_form import with_batch
from bitsweep.steplog import log

_LLVM_OPTIONS = ["-vectorize-slp:bool=false"]
"""Our kernels are already vectorized. LLVM would go on to their index arithmetic, and slow it."""


def open_model(onnx_path: Path, info_path: Path, batch: int) -> tvm.IRModule:
    ModelInfo.read(info_path).require_batch(batch)
    return import_onnx(with_batch(onnx.load(onnx_path), batch))


def context_for(probed: Mapping[str, Any], passes: Sequence[str]) -> Context:
    return Context(
        Target({**probed["llvm"], "cl-opt": _LLVM_OPTIONS}), probed["threads"], tuple(passes)
    )


def build(module: tvm.IRModule, context: Context) -> tvm.runtime.Executable:
    return relax.build(lower(module, context), context.target, relax_pipeline=None)


def _description(
    info_path: Path, inputs_path: Path | None, probed: Mapping[str, Any], batch: int
) -> dict[str, Any]:
    exported = read_result(info_path)
    used = read_result(inputs_path)["inputs"] if inputs_path else exported["model"]
    return {
        "model": exported["model"],
        "tokenizer": exported.get("tokenizer"),
        "preprocessing": used["preprocessing"],
        "batch": batch,
        "target": {key: value for key, value in probed.items() if key != "peaks"},
    }


def compile_model(
    onnx_path: Path,
    info_path: Path,
    target_path: Path,
    choices_path: Path | None,
    passes: Sequence[str],
    batch: int,
    library_path: Path,
    result_path: Path,
    inputs_path: Path | None = None,
) -> None:
    """The library describes its preprocessing as `inputs_path` does, or else as the model's own."""
    started = time.monotonic()
    probed = read_result(target_path)
    context = context_for(probed, passes)
    if choices_path:
        tuned = read_result(choices_path)
        context.tuned = {key: Choice(**fields) for key, fields in tuned["choices"].items()}
        context.schedules = tuned["schedules"]
    try:
        executable = build(open_model(onnx_path, info_path, batch), context)
    finally:
        for entry in context.implementations:
            log.info("%s: %s; %s", entry.operator, entry.implementation, entry.reason)
    with atomically(library_path) as partial:
        executable.export_library(str(partial))
        append_description(partial, _description(info_path, inputs_path, probed, batch))

    total = sum(entry.multiply_adds for entry in context.implementations)
    integer = sum(entry.multiply_adds for entry in context.implementations if entry.is_integer)
    by_kind: Counter[str] = Counter()
    for entry in context.implementations:
        by_kind[entry.arithmetic] += entry.multiply_adds
    settings = {
        "passes": passes,
        "batch": batch,
        "llvm": probed["llvm"],
        "threads": context.threads,
    }
    result = {
        "seconds": time.monotonic() - started,
        "instruction_set": context.isa.name,
        "multiply_adds": total,
        "integer_share": 100 * integer / total if total else None,
        "arithmetic": {kind: 100 * count / total for kind, count in by_kind.most_common() if count},
        "operators": [asdict(entry) for entry in context.implementations],
        "functions": {name: asdict(work) for name, work in context.work.items()},
    }
    write_result(result_path, settings, result)
