"""Writes a kit that checks, tunes and times CUDA libraries on a machine with no TVM.

python benchmarks/gpu.py KIT [--arch sm_80] [--rows resnet50:int8:O3:32 ...]
make -j -C KIT check            # there: needs nvcc, NumPy, onnx, ONNX Runtime, torch, torchvision
bitsweep report KIT/results

Each row is what `bitsweep export` writes, less its weights, which are made again from seeds.
"""

import argparse
import json
import lzma
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from gpu_rows import ARRANGE, KIT, Spec, compiled, seeded

from bitsweep.compiler.backends.cuda.ops.weights import Weights
from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.build import context_for, open_model
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.compiler.passes.generate.emit_kernels import data_of
from bitsweep.compiler.pipeline import plan_kernels
from bitsweep.results.compilation import Compilation
from bitsweep.results.library import read_info
from bitsweep.results.program import Program
from bitsweep.results.summary import Summary, SummaryRow
from bitsweep.results.target import ProbedTarget
from bitsweep.ship.cuda import export_cuda
from bitsweep.sweep.workflow.cache_keys import kernel_code_key
from bitsweep.targets.cpu_features import resolve
from bitsweep.targets.nvcc import nvcc_options

ROWS = [
    *(f"resnet18:{precision}:O3:1" for precision in ("fp32", "fp16", "bf16", "int8")),
    *(
        f"resnet50:{row}:{batch}"
        for row in ("fp16:O3", "int8:O3", "int8:dp4a")
        for batch in (1, 32)
    ),
    *(f"decoder:{precision}:O3:1" for precision in ("w4g32", "fp16")),
]
KERNELS_IN_FILE = 24
Document = dict[str, Any]


def recipes(graph: Graph, tensors: dict[str, np.ndarray], weights: bytes) -> Iterator[Document]:
    """Where each seeded tensor lies among the weights, and in which order."""

    def located(recipe: Document) -> Iterator[Document]:
        data = seeded.laid_out(tensors[recipe["tensor"]], recipe)
        if (offset := weights.find(data[:4096])) >= 0 and weights.startswith(data, offset):
            yield recipe | {"offset": offset, "bytes": len(data)}

    for name in tensors:
        yield from located({"tensor": name, "function": None})
    for call in (each for each in KernelCall.all_in(graph) if each.kernel.weight_count):
        own = data_of(graph, call).weights[0]
        function, dtype, arguments = Weights(call.kernel).recipe()
        how = {"function": function, "dtype": dtype, "arguments": arguments, "shape": own.shape}
        for name, values in (pair for pair in tensors.items() if pair[1].size == own.size):
            for is_transposed in (False, True):
                first = (values.T if is_transposed else values).flat[:64].astype("f4")
                if np.array_equal(first, own.flat[:64]):
                    yield from located(how | {"tensor": name, "is_transposed": is_transposed})


def tasks(graph: Graph, context: Context, program: Program, folder: Path, most: int) -> list:
    """Each function's first choices. The first of them is the rule's, which the library has."""
    backend, found, others = context.backend, {}, []
    launches: dict[str, list[int]] = {}
    for step, span in zip(program.main.steps, program.launch_ranges("main"), strict=True):
        launches.setdefault(f"{step.function}_kernel", []).append(span.start)
    for call in KernelCall.all_in(graph):
        choices = backend.choices(call.kernel, context.passes)[: 1 + most]
        signature, _ = backend.prepare(call.kernel, choices[0], data_of(graph, call))
        kernels = [CudaKernel.of(backend.function(signature, choice)) for choice in choices]
        # The kit replaces a launch's kernel and sizes, but not its tensor maps.
        choices, kernels = zip(
            *(
                x
                for x in zip(choices, kernels, strict=True)
                if x[1].tensor_maps == kernels[0].tensor_maps
            ),
            strict=True,
        )
        name = next(each for each in launches if kernels[0].source(each) in program.cuda.source)
        if name in found or not choices[1:]:
            continue
        found[name] = {"key": call.key, "launches": launches[name], "candidates": []}
        for index, (choice, kernel) in enumerate(zip(choices, kernels, strict=True)):
            own = {"file": "", "kernel": name}
            if index:
                file = f"candidates{len(others) // KERNELS_IN_FILE}.cu"
                own = {"file": file, "kernel": f"{name}_{index}"}
                others.append((own, kernel))
            sizes = kernel.blocks, kernel.threads, kernel.shared_bytes
            found[name]["candidates"].append(own | {"choice": asdict(choice), "sizes": sizes})
    for start in range(0, len(others), KERNELS_IN_FILE):
        part = others[start : start + KERNELS_IN_FILE]
        helpers = dict.fromkeys(text for _, kernel in part for text in kernel.helpers)
        sources = (kernel.source(own["kernel"]) for own, kernel in part)
        text = "\n".join(['#include "prelude.cuh"', *helpers, *sources])
        (folder / part[0][0]["file"]).write_text(text)
    (folder.parent / "prelude.cuh").write_text(backend.prelude())
    return list(found.values())


def decode_bytes(program: Program, info: Any, tokens: int) -> int:
    """The constants of its dense layers, and the cache so far."""
    starts = {
        value for each in program.launches for space, value in each.arguments if space == "weights"
    }
    ordered = [*sorted(starts), program.weights_bytes]
    sizes = dict(zip(ordered, np.diff(ordered).tolist(), strict=False))
    dense = (each for each in program.entries["decode"].steps if each.function.startswith("dense"))
    read = {x for each in dense for space, x in each.launches[0].arguments if space == "weights"}
    return sum(map(sizes.get, read)) + 4 * 2 * info.decoder.layers * info.decoder.width * tokens


def write_row(spec: Spec, probed: ProbedTarget, work: Path, kit: Path, candidates: int) -> None:
    built, folder = compiled(spec, probed, work), kit / spec.name
    info = read_info(built.library)
    program = info.program
    assert program
    vocabulary = info.decoder and info.decoder.vocabulary
    shape = list(program.main.parameters[0].shape_at(program.main.usual_dimensions))
    given = seeded.inputs(shape, vocabulary)
    limit, *_ = export_cuda(built.library, built.source, [given], folder, "model")
    context = context_for(probed, built.plan)
    graph = Graph(plan_kernels(open_model(built.source, built.info, spec.batch), context))

    model, tensors = onnx.load(built.source), {}
    for tensor in (each for each in model.graph.initializer if each.name in built.tensors):
        tensors[tensor.name] = onnx.numpy_helper.to_array(tensor)
        tensor.ClearField("raw_data")
    weights = bytearray((folder / "weights.bin").read_bytes())
    for recipe in (found := list(recipes(graph, tensors, bytes(weights)))):
        weights[recipe["offset"] : recipe["offset"] + recipe["bytes"]] = bytes(recipe["bytes"])

    compilation = Compilation.read(built.library.with_name("compile.json"))
    line = SummaryRow(
        model=f"{spec.model}-seeded",
        target=probed.cuda,
        precision=spec.precision,
        passes=spec.passes,
        batch=spec.batch,
        runtime="tvm",
        status="ok",
        has_integers=bool(compilation.integer_share),
        integer_share=compilation.integer_share,
        arithmetic=" + ".join(f"{x:.3g}% {kind}" for kind, x in compilation.arithmetic.items()),
        size_mb=built.library.stat().st_size / 1e6,
        checked_by="outputs",
    )
    is_tuned = spec.passes == "O3" and not info.decoder
    spans = {name: program.launch_range(name) for name in program.entries}
    row = {
        "architecture": spec.model,
        "input_shape": shape,
        "vocabulary": vocabulary,
        "limit": limit,
        "tensors": built.tensors,
        "recipes": found,
        "line": line.model_dump(exclude_none=True, exclude={"notes", "judged_by"}),
        "entries": {name: (span.start, len(span)) for name, span in spans.items()},
        "tasks": tasks(graph, context, program, folder, candidates) if is_tuned else [],
        "decoder": info.decoder and info.decoder.model_dump(),
        "decode_bytes": info.decoder and decode_bytes(program, info, shape[1]),
    }
    hollow = {"row.json": json.dumps(row).encode(), "hollow.onnx": model.SerializeToString()}
    for name, data in (hollow | {"hollow.bin": weights}).items():
        (folder / f"{name}.xz").write_bytes(lzma.compress(data, preset=1))
    for name in ("weights.bin", "check.bin"):
        (folder / name).unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kit", type=Path, help="a new folder")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="MODEL:PRECISION:PASSES:BATCH")
    parser.add_argument("--candidates", type=int, default=8, help="to try for each kernel")
    parser.add_argument("--work", type=Path, help="keeps the ONNX files, for the next kit")
    options = parser.parse_args()
    if options.kit.exists():
        sys.exit(f"{options.kit} exists. Name a new folder.")
    shutil.copytree(KIT, options.kit, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ARRANGE, options.kit)
    probed = ProbedTarget(llvm=resolve("host"), cuda=options.arch)
    specs = list(map(Spec.parse, options.rows))
    with tempfile.TemporaryDirectory() as scratch:
        for spec in specs:
            print(spec.name, flush=True)
            write_row(spec, probed, options.work or Path(scratch), options.kit, options.candidates)
    names = [spec.name for spec in specs]
    own_code = " ".join(nvcc_options(options.arch)[:-1])
    (options.kit / "kit.mk").write_text(f"ROWS := {' '.join(names)}\nOPTIONS := {own_code}\n")
    summary = Summary(settings={"label": "gpu-kit", "command": "make check"}, rows=[])
    conditions = {"target": {"cuda": options.arch}, "threads": 1, "code": kernel_code_key()}
    facts = {"rows": names, "summary": json.loads(summary.as_json()), "conditions": conditions}
    (options.kit / "kit.json").write_text(json.dumps(facts))
    size = sum(each.stat().st_size for each in options.kit.rglob("*") if each.is_file())
    print(f"{options.kit}: {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
