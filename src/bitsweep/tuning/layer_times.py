"""Each layer's kernel time at each width, on this machine."""

from collections.abc import Sequence

import numpy as np
import onnx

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
from bitsweep.support.steplog import Progress
from bitsweep.tuning.bench import Bench, time_in_rounds
from bitsweep.tuning.generator_task import GeneratorTask


def time_layers(
    state: QuantizerState, options: Sequence[BitConfigs], inputs: Inputs, probed: ProbedTarget
) -> list[dict[str, float]]:
    """Seconds for each of the options, by layer. Zero for a layer that has no kernel of ours."""
    context = context_for(probed, OPTIONAL_PASSES)
    constants = GraphIndex(state.model.graph).constants
    sources = {name for layer in state.layers for name in layer.node.input}
    names = {name for name in sources if name and name not in constants}
    values = next(observe(state.model, names, inputs, context.threads, "inputs"))
    bench = Bench(context, model_bytes=sum(layer.size for layer in state.layers))
    times: list[dict[str, float]] = [{} for _ in options]
    known: dict[tuple[str, ...], list[float]] = {}
    progress = Progress(len(state.layers), "layers timed")
    for done, layer in enumerate(state.layers, 1):
        configs = list(dict.fromkeys(option[layer.name] for option in options))
        found = (_task(state, layer, config, values, bench) for config in configs)
        tasks = [task for task in found if task]
        key = tuple(task.key for task in tasks)
        if len(tasks) == len(configs) and key not in known:
            with bench.timers([task.untuned_trial() for task in tasks]) as timers:
                known[key] = time_in_rounds(timers)
        seconds = known[key] if len(tasks) == len(configs) else [0.0] * len(configs)
        for option, by_layer in zip(options, times, strict=True):
            by_layer[layer.name] = seconds[configs.index(option[layer.name])]
        progress.update(done)
    return times


def _task(
    state: QuantizerState,
    layer: Layer,
    config: BitConfig,
    values: dict[str, np.ndarray],
    bench: Bench,
) -> GeneratorTask | None:
    model, sources = state.alone(layer, config)
    for value, source in zip(model.graph.input, sources, strict=True):
        shape = values[source].shape
        value.CopyFrom(
            onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape)
        )
    graph = Graph(plan_kernels(import_onnx(model), bench.context))
    call = next((call for call in KernelCall.all_in(graph) if call.kernel.weight_count), None)
    return GeneratorTask(graph, call, bench) if call else None
