"""A small GPT-2 with random weights, against transformers."""

import numpy as np
import onnx
import pytest
import torch
import transformers
import tvm
from tvm import relax

from bitsweep.compiler.emit.build import open_model
from bitsweep.compiler.emit.vm import build
from bitsweep.models.settings import Model
from bitsweep.runtimes.device import use_threads
from bitsweep.runtimes.generation import Generation
from bitsweep.runtimes.instrument import listen
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import THREADS, context_of, pass_list
from helpers.data import export_model, inputs_for
from helpers.graphs import reference
from helpers.language import LENGTH, POSITIONS, VOCABULARY, save_small_gpt2
from helpers.precisions import bundled, quantize
from helpers.verifying import Row

pytestmark = pytest.mark.xdist_group("generation")
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    model = Model(source=f"hf:{save_small_gpt2(folder / 'source')}")
    export_model(model, {"input_ids": [1, LENGTH]}, folder / "model.onnx", folder / "model.json")
    return folder


def compiled(folder, passes, name="model.onnx"):
    use_threads(THREADS)
    context = context_of(passes=passes)
    executable = build(open_model(folder / name, folder / "model.json", 1, context), context)
    machine = relax.VirtualMachine(executable, tvm.cpu())
    return Generation(machine, context.segments.decoder), machine, executable


@pytest.fixture(scope="module")
def recording(folder):
    return compiled(folder, (*pass_list("O3"), "record_workloads"))


@pytest.fixture(scope="module")
def network(folder):
    return transformers.GPT2LMHeadModel.from_pretrained(folder / "source").requires_grad_(False)


@pytest.mark.parametrize("prompt", [1, 7, 16, 33])
def test_any_prompt_and_the_steps_after_it_give_transformers_logits(recording, network, prompt):
    generation = recording[0]
    got = [generation.prefill(TOKENS[:prompt].tolist()), *map(generation.decode, TOKENS[prompt:])]
    expected = network(torch.tensor(TOKENS[None])).logits[0, prompt - 1 :].numpy()
    assert relative_error([np.array(got)], [expected]) < 1e-4


def test_one_library_records_each_prompts_length_and_one_row_for_decoding(recording):
    generation, machine, _ = recording
    for prompt in (7, 19):
        seen = listen(machine)
        generation.prefill(TOKENS[:prompt].tolist())
        assert {(m, n, k): c for (_, _, m, n, k), c in seen.items() if n == 192} == {
            (prompt, 192, 64): 2
        }
    seen = listen(machine)
    generation.decode(3)
    assert {rows for _, _, rows, _, _ in seen} == {1} and seen.total() == 9


def test_tokens_and_places_out_of_range_are_stopped(recording):
    with pytest.raises(ValueError, match="token must be below"):
        recording[0].prefill([VOCABULARY])
    with pytest.raises(ValueError, match=f"from 1 to {POSITIONS} tokens"):
        recording[0].prefill([0] * (POSITIONS + 1))


@pytest.mark.parametrize(
    ("precision", "passes", "tolerance"),
    [("w4g32", "O3", 1e-4), ("int8", "O3", 0.03), ("w4g32", ("select_kernels",), 1e-4)],
)
def test_quantized_generation_follows_its_file(folder, precision, passes, tolerance):
    inputs = inputs_for(folder / "model.json", "calibration", count=8, pooled=True)
    model = quantize(folder / "model.onnx", inputs, bundled(precision))
    (folder / "narrow.onnx").write_bytes(model.SerializeToString())
    generation, machine, executable = compiled(folder, passes, "narrow.onnx")
    (tokens,) = inputs.sample(0)
    (expected,) = reference(model, tokens)
    got = [generation.prefill(tokens[0, :9].tolist()), *map(generation.decode, tokens[0, 9:])]
    assert relative_error([np.array(got)], [expected[0, 8:]]) < tolerance
    assert (
        relative_error([machine["main"](tvm.runtime.tensor(tokens)).numpy()], [expected])
        < tolerance
    )
    assert "bitsweep.workload" not in executable.as_text()


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_wrong_decode_fails_the_check_though_main_is_right(
    folder, tmp_path, monkeypatch, precision
):
    row = Row(onnx.load(folder / "model.onnx"), tmp_path, precision and bundled(precision))
    assert row.compile().verify()["status"] == "ok"
    right = Generation.decode
    monkeypatch.setattr(Generation, "decode", lambda self, token: right(self, token // 2))
    with pytest.raises(BitsweepError, match="the logits of its prefill and decode"):
        row.verify()
