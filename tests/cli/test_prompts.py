"""`predict` continues prompts as transformers does, here with Gemma 3 for text and images."""

import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from bitsweep.models.settings import Model
from bitsweep.results.library import read_info
from bitsweep.tasks.language.prompts import text_pieces
from helpers.data import export_model
from helpers.language import small_tokenizer
from helpers.predicting import compile_library, draw, predicted

pytestmark = pytest.mark.xdist_group("prompts")
ENDING = "The river"


def continuation(network, tokenizer, prompt):
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    generated = network.generate(tokens, max_new_tokens=6, do_sample=False)
    return generated[0, tokens.shape[1] :].tolist()


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Only its tokenizer names the end token, which is the fourth after ENDING."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("gemma"), small_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16}
    text |= {"max_position_embeddings": 64, "eos_token_id": None, "pad_token_id": None}
    config = transformers.Gemma3Config(
        text_config=text | {"initializer_range": 0.5, "tie_word_embeddings": False},
        vision_config=sizes | {"image_size": 16},
        mm_tokens_per_image=1,
        tie_word_embeddings=False,
    )
    network = transformers.Gemma3ForConditionalGeneration(config).eval()
    network.save_pretrained(source := folder / "source")
    end = continuation(network, tokenizer, ENDING)[3]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    tokenizer.backend_tokenizer.enable_padding(length=16, pad_id=end)
    tokenizer.backend_tokenizer.enable_truncation(16)
    tokenizer.save_pretrained(source)
    files = folder / "model.onnx", folder / "model.json"
    export_model(Model(source=f"hf:{source}"), {"input_ids": [1, 8]}, *files)
    draw(folder, "check")
    return compile_library(folder), network, transformers.AutoTokenizer.from_pretrained(source)


def test_it_is_a_language_model_whose_tokenizer_neither_pads_nor_cuts(gemma):
    info = read_info(gemma[0])
    assert (info.model.text, info.model.task.name) == ("causal", "language")
    shipped = Tokenizer.from_str(info.tokenizer)
    assert (shipped.padding, shipped.truncation) == (None, None)


def test_each_prompt_is_continued_whole_and_by_itself(gemma, capsys):
    library, network, tokenizer = gemma
    prompts = ["A stone bridge", "one two " * 12 + "three", "It was \N{REPLACEMENT CHARACTER}"]
    lengths = [len(tokenizer(prompt).input_ids) for prompt in prompts]
    assert lengths[0] < 16 < lengths[1]
    expected = [text + tokenizer.decode(continuation(network, tokenizer, text)) for text in prompts]
    assert "\n".join(predicted(capsys, library, *prompts, "--tokens", 6)) == "\n".join(expected)


def test_generation_stops_at_an_end_token_that_only_the_tokenizer_names(gemma, capsys):
    library, network, tokenizer = gemma
    tokens = continuation(network, tokenizer, ENDING)
    assert tokens.index(tokenizer.eos_token_id) == 3 and tokens[4] != tokens[3]
    expected = ENDING + tokenizer.decode(tokens[:3])
    assert "\n".join(predicted(capsys, library, ENDING, "--tokens", 6)) == expected


def piece_tokenizer():
    """As Llama's: a text's first space is dropped, and rare characters are spelled in bytes."""
    tokens = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@pytest.mark.parametrize("make", [piece_tokenizer, lambda: small_tokenizer().backend_tokenizer])
def test_the_pieces_join_to_the_text_after_the_prompt(make):
    rng, tokenizer = random.Random(0), make()
    for _ in range(300):
        prompt, text = ("".join(rng.choices("ab  é€😀\ufffd", k=rng.randint(1, 5))) for _ in "12")
        pieces = text_pieces(tokenizer, tokenizer.encode(prompt).ids, tokenizer.encode(text).ids)
        assert "".join(pieces) == text
