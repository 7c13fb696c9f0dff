"""The compile step: an ONNX file to a library that needs only the TVM runtime."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import tvm

from bitsweep.compiler.backends.table import backend_for, tvm_target
from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.entries import import_entries
from bitsweep.compiler.emit.vm import build_library
from bitsweep.compiler.settings import PassPlan
from bitsweep.graph.external import load_model
from bitsweep.results import library
from bitsweep.results.compilation import Compilation
from bitsweep.results.model import Export
from bitsweep.results.program import remove_companions
from bitsweep.results.record import Document
from bitsweep.results.target import ProbedTarget
from bitsweep.results.tuning import Choices
from bitsweep.support.files import atomically
from bitsweep.support.steplog import log


def open_model(
    onnx_path: Path, info_path: Path, batch: int, context: Context | None = None
) -> tvm.IRModule:
    """With a `context`, a language model is opened for prefill and decode too."""
    (info := Export.read(info_path).model).require_batch(batch)
    return import_entries(load_model(onnx_path), info.ranges, batch, context)


def context_for(probed: ProbedTarget, passes: Sequence[str] | PassPlan) -> Context:
    plan = passes if isinstance(passes, PassPlan) else PassPlan(passes=tuple(passes))
    target = tvm_target(probed.llvm, probed.cuda)
    selection = plan.args.select_kernels
    backend = backend_for(target, probed.threads, selection.block, selection.tensor_cores)
    return Context(
        target, backend, plan.passes, plan=plan, linker=probed.linker, is_remote=bool(probed.rpc)
    )


def compile_model(
    onnx_path: Path,
    info_path: Path,
    target_path: Path,
    choices_path: Path | None,
    passes: Sequence[str] | PassPlan,
    batch: int,
    library_path: Path,
    result_path: Path,
    dump_ir: bool = False,
    cache_folder: Path | None = None,
    processes: int = 1,
) -> None:
    """The library describes its model as the export does, until `describe_library` says more."""
    started, probed = time.monotonic(), ProbedTarget.read(target_path)
    context, dumps = context_for(probed, passes), library_path.with_name("ir")
    shutil.rmtree(dumps, ignore_errors=True)
    remove_companions(library_path)
    context.dump_folder = dumps if dump_ir else None
    context.cache_folder, context.processes = cache_folder, processes
    if choices_path:
        tuned = Choices.read(choices_path)
        context.tuned = {
            key: context.backend.stored_choice(fields) for key, fields in tuned.choices.items()
        }
        context.schedules = tuned.schedules
    try:
        built = build_library(open_model(onnx_path, info_path, batch, context), context)
    finally:
        for entry in context.implementations:
            log.info("%s: %s; %s", entry.operator, entry.implementation, entry.reason)
    with atomically(library_path) as partial, tempfile.TemporaryDirectory() as scratch:
        built.link(partial, Path(scratch), probed.linker)
        info = _library_info(info_path, probed, batch, context)
        info.watched, info.program = built.watched, built.program
        info.code_digest = library.code_digest(partial, partial.stat().st_size)
        library.append_info(partial, info)
        built.write_companions(library_path, Path(scratch), info.code_digest, probed)
        if dump_ir:
            built.dump_code(partial, dumps)
    settings = context.plan.model_dump() | probed.model_dump(
        include={"llvm", "threads", "cuda", "linker"}
    )
    _compilation(context, info, {**settings, "batch": batch}, time.monotonic() - started).write(
        result_path
    )


def _library_info(
    info_path: Path, probed: ProbedTarget, batch: int, context: Context
) -> library.LibraryInfo:
    exported = Export.read(info_path)
    return library.LibraryInfo(
        model=exported.model,
        tokenizer=exported.tokenizer,
        decoder=context.decoder,
        why_no_generation=None if context.decoder else context.why_no_generation,
        preprocessing=exported.model.preprocessing,
        batch=batch,
        passes=context.passes,
        target=library.Requirements(**dict(probed)),
        checks_indices=True,
        rounds_residuals=context.rounds_residuals,
        kernels={
            name: library.KernelFacts(
                layouts=[asdict(context.backend.as_stored(layout)) for layout in layouts],
                computes=name in context.keys,
                layers=context.work[name].layers,
            )
            for name, layouts in context.layouts.items()
        },
    )


def _compilation(
    context: Context, info: library.LibraryInfo, settings: Document, seconds: float
) -> Compilation:
    total = sum(entry.multiply_adds for entry in context.implementations)
    integer = sum(entry.multiply_adds for entry in context.implementations if entry.is_integer)
    by_kind: Counter[str] = Counter()
    for entry in context.implementations:
        by_kind[entry.arithmetic] += entry.multiply_adds
    return Compilation(
        settings=settings,
        seconds=seconds,
        code_digest=info.code_digest,
        instruction_set=context.backend.machine.name,
        why_no_generation=info.why_no_generation,
        multiply_adds=total,
        integer_share=100 * integer / total if total else None,
        arithmetic={kind: 100 * count / total for kind, count in by_kind.most_common() if count},
        operators=context.implementations,
        functions=context.work,
        pass_seconds=[
            {"place": place, "pass": name, "seconds": s} for place, name, s in context.pass_seconds
        ],
    )
