"""A GPT-2's libraries against transformers, against each other and against ONNX Runtime's 4 bits.

python benchmarks/language.py experiment=language models=[gpt2]
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import transformers
from onnx import TensorProto, helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from bitsweep.cli import main as bitsweep
from bitsweep.compiler.settings import PLACES
from bitsweep.data.inputs import Inputs
from bitsweep.measure.generation import decoder_of, generation_of
from bitsweep.results.decoder import Decoder
from bitsweep.runtimes.runner import Artifact
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.workflow import paths

TOKENS, ROUNDS = 32, 9
CAPACITY = 256
SETTLING_SECONDS = 0.3
"""Idle thread pools spin for a while, and would slow the next runtime."""
Generate = Callable[[list[int]], tuple[list[int], float]]
"""From a prompt to its greedy tokens, and the median seconds of decoding one."""


def with_fused_attention(model: onnx.ModelProto, decoder: Decoder) -> onnx.ModelProto:
    """ONNX Runtime's fastest form: its own attention, which writes to the cache in place."""
    graph, nodes = model.graph, []
    value = helper.make_tensor_value_info
    del graph.input[:], graph.value_info[:]
    graph.output[0].type.tensor_type.ClearField("shape")
    graph.input.extend(value(name, TensorProto.INT64, [1, "n"]) for name in ("input_ids", PLACES))
    graph.input.extend(
        [value("last", TensorProto.INT32, [1]), value("total", TensorProto.INT32, [])]
    )
    layers = {decoder.mixed(layer): layer for layer in range(decoder.layers)}
    shape = [1, decoder.heads, CAPACITY, decoder.head_size]
    for node in graph.node:
        if (layer := layers.get(node.output[0])) is not None:
            past, present = (
                [f"{when}{layer}{part}" for part in "kv"] for when in ("past", "present")
            )
            graph.input.extend(value(name, TensorProto.FLOAT, shape) for name in past)
            graph.output.extend(value(name, TensorProto.FLOAT, shape) for name in present)
            inputs = [decoder.projected(layer), "", "", *past, "last", "total"]
            heads = {"num_heads": decoder.heads, "kv_num_heads": decoder.heads}
            node = helper.make_node(
                "GroupQueryAttention",
                inputs,
                [node.output[0], *present],
                domain="com.microsoft",
                **heads,
            )
        if node.output[0] != PLACES:
            nodes.append(node)
    needed, kept = {each.name for each in graph.output}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    inputs, outputs, constants = (
        graph.input,
        graph.output,
        [t for t in graph.initializer if t.name in needed],
    )
    opsets = [*model.opset_import, helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph(kept[::-1], "cached", inputs, outputs, constants),
        opset_imports=opsets,
        ir_version=10,
    )


def onnx_runtime(float_path: str, decoder: Decoder, threads: int, is_narrow: bool) -> Generate:
    """Groups of 32, with the activations in int8, which is its fastest accuracy level."""
    model = with_fused_attention(onnx.load(float_path), decoder)
    if is_narrow:
        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        model = quantizer.model.model
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_output("logits")
    shape = (1, decoder.heads, CAPACITY, decoder.head_size)
    caches = {
        each.name: onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32))
        for each in session.get_inputs()
        if each.name.startswith("past")
    }
    for name, cache in caches.items():
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(name.replace("past", "present"), cache)

    def step(tokens: list[int], place: int) -> int:
        end = place + len(tokens)
        given = {"input_ids": np.array([tokens]), PLACES: np.arange(place, end)[None]}
        given |= {"last": np.array([end - 1], np.int32), "total": np.array(end, np.int32)}
        for name, array in given.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        return int(binding.get_outputs()[0].numpy()[0, -1].argmax())

    def generate(prompt: list[int]) -> tuple[list[int], float]:
        tokens, times = [step(prompt, 0)], [time.perf_counter()]
        while len(tokens) < TOKENS:
            tokens.append(step(tokens[-1:], len(prompt) + len(tokens) - 1))
            times.append(time.perf_counter())
        return tokens, float(np.median(np.diff(times)))

    return generate


def ours(artifact: Artifact, decoder: Decoder, threads: int) -> Generate:
    generation = generation_of(artifact.open(threads), decoder)

    def generate(prompt: list[int]) -> tuple[list[int], float]:
        made = [(token, time.perf_counter()) for token in generation.greedy(prompt, TOKENS)]
        tokens, times = zip(*made, strict=True)
        return list(tokens), float(np.median(np.diff(times)))

    return generate


def main() -> int:
    if status := bitsweep(["run", *sys.argv[1:]]):
        return status
    sweep = resolve_sweep(sys.argv[1:])
    rows = [
        row for row in sweep.rows() if not row.is_baseline and row.model == sweep.axes.models[0]
    ]
    artifacts = {row.precision: Artifact("tvm", Path(row.artifact_file()), 1) for row in rows}
    if not (decoder := decoder_of(artifacts["fp32"])):
        sys.exit("The first model must be a GPT-2.")
    prompt = list(Inputs.read(Path(rows[0].path(paths.EVALUATION.output))).tokens[0])
    network = transformers.AutoModelForCausalLM.from_pretrained(
        sweep.model(rows[0].model).source[3:]
    )
    ids = network.lm_head.weight.new_tensor([prompt]).long()
    expected = network.generate(ids, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)[
        0, len(prompt) :
    ].tolist()
    runtimes = {
        name: ours(artifact, decoder, sweep.threads) for name, artifact in artifacts.items()
    }
    rival = "ONNX Runtime, 4 bits"
    # In float it must give transformers' tokens, which shows that its graph is right.
    for name in ("ONNX Runtime, fp32", rival):
        exported = rows[0].path(paths.EXPORT.output)
        runtimes[name] = onnx_runtime(exported, decoder, sweep.threads, name == rival)
    results: dict[str, list[tuple[list[int], float]]] = {name: [] for name in runtimes}
    for _ in range(ROUNDS):
        for name, generate in runtimes.items():
            time.sleep(SETTLING_SECONDS)
            results[name].append(generate(prompt))
    seconds = {name: np.array([each[1] for each in own]) for name, own in results.items()}
    print(
        "| runtime | first tokens equal to transformers' | tokens/s | against fp32 | against "
        "ONNX Runtime |"
    )
    for name, own in seconds.items():
        same = int(np.cumprod(np.equal(results[name][0][0], expected)).sum())
        ratios = (f"{np.median(seconds[other] / own):.2f}" for other in ("fp32", rival))
        print(f"| {name} | {same} of {TOKENS} | {1 / np.median(own):.0f} | {' | '.join(ratios)} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
