"""A small GPT-2 with seeded random weights, saved as the hub would hold it."""

from importlib import resources

import tokenizers
import torch
import transformers

VOCABULARY, POSITIONS, LENGTH = 2100, 48, 24
_CHAT = "Q: {{ messages[0].content }}{% if add_generation_prompt %} A:{% endif %}"


def small_tokenizer():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = resources.files("bitsweep.data").joinpath("prose.txt").read_text()
    tokenizer.train_from_iterator([text], VOCABULARY, min_frequency=1, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, chat_template=_CHAT
    )


def save_small_gpt2(folder):
    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": POSITIONS}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, initializer_range=0.1, **sizes, **ends)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return folder
