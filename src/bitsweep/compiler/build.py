"""The compile step: an ONNX file to a library that needs only the TVM runtime."""

from __future__ import annotations

import hashlib
import shutil
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax import vm_build
from tvm.target import Target

from bitsweep.compiler import cuda_build
from bitsweep.compiler.context import Context
from bitsweep.compiler.dumps import dump_code
from bitsweep.compiler.importer import import_onnx
from bitsweep.compiler.kernels.spec import Choice
from bitsweep.compiler.pass_names import PassPlan
from bitsweep.compiler.pipeline import lower, settings_of
from bitsweep.compiler.segments import cut_out_attention
from bitsweep.description import append_description
from bitsweep.files import atomically, read_result, write_result, write_text
from bitsweep.machine_code import assembly, by_cuda_kernel
from bitsweep.models.info import ModelInfo
from bitsweep.models.normal_form import with_batch
from bitsweep.runtimes.place import Place
from bitsweep.steplog import log

_LLVM_OPTIONS = ["-vectorize-slp:bool=false"]
"""Our kernels are already vectorized. LLVM would go on to their index arithmetic, and slow it."""
_TWIN = "main_in_bytecode"


def open_model(
    onnx_path: Path, info_path: Path, batch: int, context: Context | None = None
) -> tvm.IRModule:
    """A `context` is given the segments of a language model, for its prefill and decode."""
    ModelInfo.read(info_path).require_batch(batch)
    model = onnx.load(onnx_path)
    if context:
        context.segments = cut_out_attention(model)
    return import_onnx(with_batch(model, batch))


def context_for(probed: Mapping[str, Any], passes: Sequence[str] | PassPlan) -> Context:
    plan = passes if isinstance(passes, PassPlan) else PassPlan(passes=tuple(passes))
    target = Target({**probed["llvm"], "cl-opt": _LLVM_OPTIONS})
    if arch := probed.get("cuda"):
        cuda_build.point_tvm_at_the_toolkit()
        limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 * 1024}
        target = Target({"kind": "cuda", "arch": arch, **limits}, host=target)
    return Context(target, probed["threads"], plan.passes, plan=plan)


def build(module: tvm.IRModule, context: Context) -> tvm.runtime.Executable:
    lowered, started = lower(module, context), time.perf_counter()
    with settings_of(context):
        if context.plan.vm == "compiled":
            executable = _build_with_bytecode_twin(lowered, context.target)
        else:
            executable = relax.build(lowered, context.target, relax_pipeline=None)
    context.pass_seconds.append(
        ("code", "TIR lowering and code generation", time.perf_counter() - started)
    )
    return executable


def _build_with_bytecode_twin(lowered: tvm.IRModule, target: Target) -> tvm.runtime.Executable:
    """Only bytecode can be watched. Its `main` shares the compiled one's kernels and weights."""
    twin, builder = vm_build._filter_tir(lowered) or tvm.IRModule(), relax.ExecBuilder()
    twin[_TWIN] = lowered["main"].with_attr("global_symbol", _TWIN)
    vm_build._vmcodegen(builder, twin, "bytecode")
    functions = vm_build._filter_tir(vm_build._vmcodegen(builder, lowered, "compiled"))
    return vm_build._vmlink(builder, target, functions)


def compile_model(
    onnx_path: Path,
    info_path: Path,
    target_path: Path,
    choices_path: Path | None,
    passes: Sequence[str] | PassPlan,
    batch: int,
    library_path: Path,
    result_path: Path,
    inputs_path: Path | None = None,
    dump_ir: bool = False,
) -> None:
    """The library describes its preprocessing as `inputs_path` does, or else as the model's own."""
    started, probed, place = time.monotonic(), read_result(target_path), Place.read(target_path)
    context, dumps = context_for(probed, passes), library_path.with_name("ir")
    shutil.rmtree(dumps, ignore_errors=True)
    context.dump_folder = dumps if dump_ir else None
    if choices_path:
        tuned = read_result(choices_path)
        context.tuned = {key: Choice(**fields) for key, fields in tuned["choices"].items()}
        context.schedules = tuned["schedules"]
    try:
        executable = build(open_model(onnx_path, info_path, batch, context), context)
    finally:
        for entry in context.implementations:
            log.info("%s: %s; %s", entry.operator, entry.implementation, entry.reason)
    if place.cuda:
        source = cuda_build.cuda_source(executable.mod)
        write_text(library_path.with_suffix(".ptx"), cuda_build.to_ptx(source, place.cuda))
        if dump_ir:
            dump_code(by_cuda_kernel(source), dumps, ".cu")
    with atomically(library_path) as partial:
        executable.export_library(str(partial), cc=place.linker)
        with partial.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        append_description(partial, _description(info_path, inputs_path, place, batch, context))
        if dump_ir and not place.cuda:
            dump_code(assembly(partial, place.linker, context.work), dumps, ".s")
    settings = {
        **context.plan.model_dump(),
        **place.model_dump(include={"llvm", "threads", "cuda", "linker"}),
        "batch": batch,
    }
    result = {"seconds": time.monotonic() - started, "code_digest": digest, **_record(context)}
    write_result(result_path, settings, result)


def _description(
    info_path: Path, inputs_path: Path | None, place: Place, batch: int, context: Context
) -> dict[str, Any]:
    exported = read_result(info_path)
    used = read_result(inputs_path)["inputs"] if inputs_path else exported["model"]
    generates = context.segments if context.open_kernels else None
    return {
        "model": exported["model"],
        "tokenizer": exported.get("tokenizer"),
        "decoder": generates and generates.decoder.model_dump(),
        "why_no_generation": _why_no_generation(context),
        "preprocessing": used["preprocessing"],
        "batch": batch,
        "passes": context.passes,
        "target": place.model_dump(include={"llvm", "threads", "cpu_flags", "cuda"}),
        "watched": _TWIN if context.plan.vm == "compiled" else "main",
        "kernels": {
            name: {"layouts": list(map(asdict, layouts)), "computes": name in context.keys}
            for name, layouts in context.layouts.items()
        },
    }


def _why_no_generation(context: Context) -> str | None:
    return None if context.segments and context.open_kernels else context.why_no_generation


def _record(context: Context) -> dict[str, Any]:
    total = sum(entry.multiply_adds for entry in context.implementations)
    integer = sum(entry.multiply_adds for entry in context.implementations if entry.is_integer)
    by_kind: Counter[str] = Counter()
    for entry in context.implementations:
        by_kind[entry.arithmetic] += entry.multiply_adds
    return {
        "instruction_set": context.isa.name,
        "why_no_generation": _why_no_generation(context),
        "multiply_adds": total,
        "integer_share": 100 * integer / total if total else None,
        "arithmetic": {kind: 100 * count / total for kind, count in by_kind.most_common() if count},
        "operators": [asdict(entry) for entry in context.implementations],
        "functions": {name: asdict(work) for name, work in context.work.items()},
        "pass_seconds": [
            dict(zip(("place", "pass", "seconds"), each, strict=True))
            for each in context.pass_seconds
        ],
    }
