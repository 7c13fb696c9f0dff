"""Each layer's kernel time at each width, on this machine."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx
import tvm

from bitsweep.compiler.context import Context
from bitsweep.compiler.emit.build import context_for
from bitsweep.compiler.frontend.importer import import_onnx
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.pipeline import plan_kernels
from bitsweep.compiler.settings import OPTIONAL_PASSES
from bitsweep.data.inputs import Inputs
from bitsweep.graph.reading import GraphIndex
from bitsweep.quantize.activations.calibration import observe
from bitsweep.quantize.bit_config import BitConfig, BitConfigs
from bitsweep.quantize.layers import Layer
from bitsweep.quantize.state import QuantizerState
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.device import use_threads
from bitsweep.support.steplog import Progress
from bitsweep.tuning.bench import time_in_rounds
from bitsweep.tuning.generator_task import GeneratorTask


def time_layers(
    state: QuantizerState, options: Sequence[BitConfigs], inputs: Inputs, probed: ProbedTarget
) -> list[dict[str, float]]:
    """Seconds for each of the options, by layer. Zero for a layer that has no kernel of ours."""
    context = context_for(probed, OPTIONAL_PASSES)
    use_threads(context.threads)
    constants = GraphIndex(state.model.graph).constants
    names = {
        name for each in state.layers for name in each.node.input if name and name not in constants
    }
    values = next(observe(state.model, names, inputs, context.threads, "inputs"))
    model_bytes = sum(layer.size for layer in state.layers)
    times: list[dict[str, float]] = [{} for _ in options]
    known: dict[tuple[str, ...], list[float]] = {}
    progress = Progress(len(state.layers), "layers timed")
    for done, layer in enumerate(state.layers, 1):
        configs = list(dict.fromkeys(option[layer.name] for option in options))
        found = (_task(state, layer, config, values, context, model_bytes) for config in configs)
        tasks = [task for task in found if task]
        key = tuple(task.key for task in tasks)
        if len(tasks) == len(configs) and key not in known:
            known[key] = _seconds(tasks)
        seconds = known[key] if len(tasks) == len(configs) else [0.0] * len(configs)
        for option, each in zip(options, times, strict=True):
            each[layer.name] = seconds[configs.index(option[layer.name])]
        progress.update(done)
    return times


def _task(
    state: QuantizerState,
    layer: Layer,
    config: BitConfig,
    values: dict[str, np.ndarray],
    context: Context,
    model_bytes: int,
) -> GeneratorTask | None:
    model, sources = state.alone([layer], {layer.name: config})
    for value, source in zip(model.graph.input, sources, strict=True):
        shape = values[source].shape
        value.CopyFrom(
            onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape)
        )
    graph = Graph(plan_kernels(import_onnx(model), context))
    call = next((call for call in KernelCall.all_in(graph) if call.kernel.weight_count), None)
    return GeneratorTask(graph, call, context, model_bytes) if call else None


def _seconds(tasks: Sequence[GeneratorTask]) -> list[float]:
    calls = []
    for task in tasks:
        tensors = ([tvm.runtime.tensor(array) for array in arrays] for arrays in task.arguments())
        calls.append(partial(task.program(task.rule).call, *tensors))
    return time_in_rounds(calls)
