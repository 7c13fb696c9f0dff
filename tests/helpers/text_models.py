"""Tiny seeded text models with a tokenizer of whole words, saved as the hub would hold them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{number}" for number in range(40)]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[END]"]
VOCABULARY = len(WORDS) + len(SPECIAL)
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def word_tokenizer(pad_id=0, has_template=True):
    tokens = [*SPECIAL[1:], *WORDS]
    tokens.insert(pad_id, "[PAD]")
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if has_template:
        special = [(token, tokens.index(token)) for token in ("[CLS]", "[SEP]")]
        tokenizer.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special
        )
    return tokenizer


def save_tokenizer(folder, backend=None, **settings):
    usual = {
        "pad_token": "[PAD]",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
    }
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend or word_tokenizer(), **usual | settings
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_network(folder, architecture, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    network = kind(kind.config_class(**_SIZES | changes))
    network.save_pretrained(folder)
    save_tokenizer(folder)
    return network.eval().requires_grad_(False)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_modules(folder, pooling="mean_tokens", later=("Normalize",)):
    """As sentence-transformers does."""
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{n}_{kind}" if n else ""}
        for n, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
