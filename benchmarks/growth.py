"""How the time and memory of quantizing grow with a graph's nodes, on a chain and a residual net.

python benchmarks/growth.py [--precision int8] [--export] [--compile] [NODES ...]

Each step runs in a new process on one thread. Its CPU time and the rise of its peak memory are
counted from after its imports. It fails if quantizing grows 1.5 times as fast as the graph.
"""

from __future__ import annotations

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml
from common import export_checked, print_row
from onnx import TensorProto, helper, numpy_helper

from bitsweep.data.settings import Split
from bitsweep.models.settings import Model
from bitsweep.quantize.driver import quantize_file
from bitsweep.quantize.settings import Precision
from bitsweep.results.target import ProbedTarget
from bitsweep.sweep.config.config_files import bundle_root
from bitsweep.tasks.preprocess import preprocess

CHANNELS, SIDE, CALIBRATING = 16, 8, 32
STEEPEST = 1.5


def network(nodes: int, is_residual: bool) -> onnx.ModelProto:
    """Convolutions and ReLUs, whose activations keep their size at any depth."""
    rng, graph = np.random.default_rng(0), onnx.GraphProto(name="growth")

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"{operator}{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolution(source: str, gain: float) -> str:
        weights = rng.normal(0, 0.1 / nodes, (CHANNELS, CHANNELS, 3, 3))
        weights[:, :, 1, 1] += gain * rng.permutation(np.eye(CHANNELS))
        names = [f"{kind}{len(graph.node)}" for kind in ("weights", "bias")]
        for name, array in zip(names, (weights, rng.normal(0, 1 / nodes, CHANNELS)), strict=True):
            graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
        return add("Conv", source, *names, pads=[1] * 4)

    last, shape = "x", [1, CHANNELS, SIDE, SIDE]
    while len(graph.node) < nodes:
        inner = add("Relu", convolution(last, 1))
        last = (
            add("Relu", add("Add", convolution(inner, 1 / nodes), last)) if is_residual else inner
        )
    graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    graph.output.append(helper.make_tensor_value_info(last, TensorProto.FLOAT, shape))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def bundled(kind: str, name: str) -> Any:
    return yaml.safe_load((bundle_root() / "config" / kind / f"{name}.yaml").read_text())


def exporting(folder: Path, precision: str) -> Callable[[], None]:
    import onnxscript.optimizer  # noqa: F401

    model = Model(source=str(folder / "source.onnx"))
    return partial(export_checked, model, {}, folder / "model.onnx", folder / "model.json")


def quantizing(folder: Path, precision: str) -> Callable[[], None]:
    inputs, how = folder / "calibration.json", Precision(**bundled("precision", precision))
    preprocess(folder / "model.json", Split(name="calibration", count=CALIBRATING), {}, inputs)
    outputs = folder / "quantized.onnx", folder / "layers.csv"
    return partial(quantize_file, folder / "model.onnx", inputs, how, 1, *outputs)


def compiling(folder: Path, precision: str) -> Callable[[], None]:
    from bitsweep.compiler.emit.build import compile_model
    from bitsweep.targets.cpu_features import resolve

    target, passes = folder / "target.json", bundled("pass_list", "O3")["passes"]
    ProbedTarget(llvm=resolve("host")).write(target)
    inputs = folder / "quantized.onnx", folder / "model.json", target
    outputs = folder / "model.so", folder / "compile.json"
    return partial(compile_model, *inputs, None, passes, 1, *outputs)


STEPS = {"export": exporting, "quantize": quantizing, "compile": compiling}


def cost(step: str, folder: Path, precision: str) -> tuple[float, float]:
    """Seconds and megabytes."""
    work = STEPS[step](folder, precision)
    started, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    work()
    risen = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    return time.process_time() - started, risen * 1024 / 1e6


def costs(
    model: onnx.ModelProto, steps: list[str], precision: str
) -> dict[str, tuple[float, float]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        onnx.save(model, Path(folder, "source.onnx"))
        return {step: pool.submit(cost, step, Path(folder), precision).result() for step in steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=[300, 3000])
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--export", action="store_true", help="show the export too")
    parser.add_argument("--compile", action="store_true", help="compile the quantized file too")
    options = parser.parse_args()
    steps, sizes = list(STEPS)[: 2 + options.compile], sorted(options.nodes)
    print_row("graph", "step", "nodes", "seconds", "MB", f"times the seconds of {sizes[0]}")
    print_row(*["---"] * 6)
    too_steep = []
    for kind in ("chain", "residual"):
        found = {n: costs(network(n, kind == "residual"), steps, options.precision) for n in sizes}
        for step in steps[not options.export :]:
            for nodes, each in found.items():
                ratio = each[step][0] / found[sizes[0]][step][0]
                print_row(kind, step, nodes, *each[step], ratio)
                if step == "quantize" and ratio > STEEPEST * nodes / sizes[0]:
                    too_steep.append(f"the {kind} graph of {nodes} nodes")
    if too_steep:
        raise SystemExit(f"Quantizing is too slow on {' and '.join(too_steep)}.")


if __name__ == "__main__":
    main()
