"""Small seeded models of each decoder family, against transformers."""

import numpy as np
import pytest
import torch

from bitsweep.models.settings import Model
from bitsweep.support.numerics import relative_error
from helpers.data import export_model
from helpers.decoders import FAMILIES, WINDOW, compiled, save_decoder
from helpers.language import VOCABULARY

TOKENS = np.random.default_rng(0).integers(2, VOCABULARY, 4 * WINDOW)


def exported(folder, family, **changes):
    network = save_decoder(folder / "source", family, **changes)
    files = folder / "model.onnx", folder / "model.json"
    export_model(Model(source=f"hf:{folder / 'source'}"), {"input_ids": [1, 16]}, *files)
    return network(torch.tensor(TOKENS[None])).logits[0].numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_decode_and_main_give_transformers_logits(family, tmp_path):
    expected = exported(tmp_path, family)
    generation, main, context = compiled(tmp_path)
    for prompt in (1, 7, 33):
        got = [generation.prefill(TOKENS[:prompt]), *map(generation.decode, TOKENS[prompt:])]
        assert relative_error([np.array(got)], [expected[prompt - 1 :]]) < 1e-5
    assert relative_error([main(TOKENS[None])[0]], [expected]) < 1e-5
    assert not any("TVM" in x.implementation for x in context.implementations if x.multiply_adds)


def test_sequences_keep_their_positions_where_rotations_lie_outside_attention(tmp_path):
    """GPT-NeoX rotates only a part of each head."""
    expected = exported(tmp_path, "gpt_neox", num_hidden_layers=1)
    generation, _, _ = compiled(tmp_path, batch=2)
    for sequence, prompt in enumerate((20, 3)):
        generation.prefill(TOKENS[:prompt], sequence)
    got = generation.decode_batch({0: TOKENS[20], 1: TOKENS[3]})
    assert relative_error([got[0], got[1]], [expected[20], expected[3]]) < 1e-5


def test_a_model_whose_tokens_meet_elsewhere_says_so_and_still_gets_main(tmp_path):
    layers = {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}
    expected = exported(tmp_path, "lfm2", **layers)
    generation, main, context = compiled(tmp_path)
    assert generation is None and "tokens also meet outside attention" in context.why_no_generation
    assert relative_error([main(TOKENS[None, :16])[0]], [expected[:16]]) < 1e-5
