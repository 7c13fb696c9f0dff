"""llama.cpp gets an importance matrix, and only the positions that its job needs."""

import importlib
import shutil

import numpy as np
import pytest
import torch
import transformers

from bitsweep.baselines.llamacpp import build, convert
from bitsweep.baselines.llamacpp.importance import measure_importance
from bitsweep.baselines.llamacpp.runner import LlamaCpp
from bitsweep.data.inputs import Inputs
from bitsweep.measure.generation import generation_of
from bitsweep.models.settings import Model
from bitsweep.results.gguf import GgufFormat
from bitsweep.support.numerics import relative_error

pytestmark = [
    pytest.mark.skipif(not build.is_built(), reason="llama.cpp is not built"),
    pytest.mark.xdist_group("llama.cpp"),
]
ORIGINAL_POSITIONS = 512
TOKENS = np.random.default_rng(0).integers(0, 50000, (4, 300))


@pytest.fixture(scope="module")
def network():
    """It has LongRoPE, and a few channels far louder than the rest, as trained models do."""
    torch.manual_seed(0)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16}
    config = transformers.Phi3Config(
        vocab_size=50257,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16384,
        original_max_position_embeddings=ORIGINAL_POSITIONS,
        rope_parameters={**rope, "rope_theta": 1e4},
        initializer_range=0.1,
    )
    network = transformers.Phi3ForCausalLM(config).eval().requires_grad_(False)
    network.model.norm.weight[::16] = 20
    return network


@pytest.fixture(scope="module")
def floats(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi3")
    network.save_pretrained(folder)
    # The converter knows only published tokenizers.
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    convert.convert(Model(source=f"hf:{folder}"), folder / "floats.gguf")
    return folder / "floats.gguf"


def test_a_short_text_gets_a_short_context_and_longropes_short_factors(network, floats):
    runner, tokens = LlamaCpp(floats, 1, 1), TOKENS[:1, :100]
    assert (
        relative_error(runner.run([tokens]), [network(torch.tensor(tokens)).logits.numpy()]) < 0.01
    )
    assert runner.capacity == 256


def test_a_text_that_outgrows_its_context_goes_on(network, floats):
    generation = generation_of(runner := LlamaCpp(floats, 1, 1), None)
    got = [generation.prefill(TOKENS[0, :255]), *map(generation.decode, TOKENS[0, 255:259])]
    expected = network(torch.tensor(TOKENS[:1, :259])).logits[0, 254:].numpy()
    assert relative_error([np.array(got)], [expected]) < 0.01
    assert runner.capacity == ORIGINAL_POSITIONS


def test_a_batch_decodes_as_many_sequences_at_once_and_they_outgrow_it_together(network, floats):
    generation, positions = generation_of(LlamaCpp(floats, 1, 3), None), [4, 255, 30]
    expected = network(torch.tensor(TOKENS[:3, :259])).logits.numpy()
    for sequence, position in enumerate(positions):
        generation.prefill(TOKENS[sequence, :position], sequence)
    for sequences in ((0, 1, 2), (1, 2), (0, 1, 2)):
        tokens = {sequence: TOKENS[sequence, positions[sequence]] for sequence in sequences}
        for sequence, got in generation.decode_batch(tokens).items():
            assert relative_error([got], [expected[sequence, positions[sequence]]]) < 0.01
            positions[sequence] += 1


def test_the_matrix_has_the_mean_square_of_each_layers_inputs(network, floats):
    block, expected = network.model.layers[0], {}
    layers = {
        block.self_attn.qkv_proj: "blk.0.attn_qkv.weight",
        block.self_attn.o_proj: "blk.0.attn_output.weight",
        block.mlp.gate_up_proj: "blk.0.ffn_up.weight",
        block.mlp.down_proj: "blk.0.ffn_down.weight",
        network.lm_head: "output.weight",
    }

    def keep(layer, inputs):
        expected[layers[layer]] = inputs[0].square().mean((0, 1)).numpy()

    hooks = [layer.register_forward_pre_hook(keep) for layer in layers]
    network(torch.tensor(TOKENS[:, :32]))
    for hook in hooks:
        hook.remove()
    measured = measure_importance(floats, [TOKENS[:1, :32], TOKENS[1:, :32]], 1)
    assert measured.keys() == expected.keys()
    for name, squares in expected.items():
        np.testing.assert_allclose(measured[name][0], squares, rtol=0.01)


@pytest.mark.parametrize(
    ("flags", "kind"), [({"avx2"}, "IQ4_NL"), ({"avx2", "amx_int8"}, "Q4_0"), ({"i8mm"}, "Q4_0")]
)
def test_the_calibration_text_makes_four_bits_more_accurate_at_the_same_size(
    network, floats, tmp_path, monkeypatch, flags, kind
):
    monkeypatch.setattr(convert, "cpu_flags", lambda: flags)
    monkeypatch.setattr(convert, "convert", lambda _model, path: shutil.copy(floats, path))
    monkeypatch.setattr(Inputs, "read", lambda _path: None)
    monkeypatch.setattr(convert, "_windows", lambda _inputs: [TOKENS[1:, :32]])
    plain, calibrated = tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"
    convert.quantize(floats, GgufFormat(kind), None, plain, 1)
    result = convert.write_gguf(None, GgufFormat("Q4_0"), tmp_path / "inputs.json", calibrated)
    assert f"{kind} in every tensor" in result.note and "from 96 calibration tokens" in result.note
    assert calibrated.stat().st_size == plain.stat().st_size
    monkeypatch.syspath_prepend(build.built() / "gguf-py")
    gguf = importlib.import_module("gguf")
    hidden = network.model(torch.tensor(TOKENS[:1, :32])).last_hidden_state[0].numpy()

    def error_of_head(path):
        (head,) = (x for x in gguf.GGUFReader(path).tensors if x.name == "output.weight")
        assert head.tensor_type.name == kind
        rounded = gguf.dequantize(head.data, head.tensor_type)
        return relative_error([hidden @ rounded.T], [hidden @ network.lm_head.weight.numpy().T])

    assert error_of_head(calibrated) < 0.8 * error_of_head(plain)
