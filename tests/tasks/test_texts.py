"""Classifiers and embeddings of sentences, on every form of table."""

import csv
import json

import numpy as np
import pyarrow
import pytest
import torch
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bitsweep.results.model import ModelInfo, TensorInfo
from bitsweep.support.errors import BitsweepError
from helpers.painted import drawn, score_inputs

WORDS = ["[PAD]", "[SEP]", "?", "bad", "fair", "good", *(f"w{n}" for n in range(40))]
CLASSES, LENGTH = ("negative", "neutral", "positive"), 12
ROWS = [(f'w{n}, "{WORDS[3 + n % 3]}" w{n // 2}', n % 3) for n in range(36)]


@pytest.fixture
def task(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A [SEP]", "$A [SEP] $B:1 [SEP]:1", [("[SEP]", 1)]
    )
    tokenizer.save(file := str(tmp_path / "tokenizer.json"))
    return {"name": "text-classification", "tokenizer": file, "classes": CLASSES}


def scored(model, task, path, floats=None):
    names = ("input_ids", "attention_mask", "token_type_ids")
    (output,) = model(*np.zeros((3, 1, LENGTH), int))
    info = ModelInfo(
        inputs=[TensorInfo(name=name, dtype="int64", shape=(1, LENGTH)) for name in names],
        outputs=[TensorInfo(name="output", dtype="float32", shape=output.shape)],
        fixed_batch=None,
    )
    return score_inputs(drawn(info, task, path, {}), model, floats or model)


def classifier(order=(0, 1, 2), segment=0):
    def model(ids, mask, types):
        seen = ids[(mask > 0) & (types == segment)]
        return [np.float32([[3 + each in seen for each in order]])]

    return model


def write_table(path, rows, header=("sentence", "label")):
    records = [dict(zip(header, row, strict=True)) for row in rows]
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    else:
        with path.open("w", newline="") as file:
            dialect = "excel" if path.suffix == ".csv" else "excel-tab"
            csv.writer(file, dialect).writerows([header, *rows])
    return path


@pytest.mark.parametrize("labels", [(0, 1, 2), ("Negative", "NEUTRAL", "positive.")])
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_a_right_model_scores_100_and_one_with_two_classes_swapped_a_third(
    tmp_path, task, suffix, labels
):
    data = write_table(tmp_path / f"a.{suffix}", [(text, labels[n]) for text, n in ROWS])
    result = scored(classifier(), task, data)
    assert (result.metric, result.score, result.images) == ("accuracy", 100, len(ROWS))
    swapped = scored(classifier((1, 0, 2)), task, data, floats=classifier())
    assert (swapped.score, swapped.score_change) == pytest.approx((100 / 3, -200 / 3))
    assert swapped.score_change_low < -200 / 3 < swapped.score_change_high < 0


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        (("hypothesis", "gold_label", "premise"), {}),
        (("b", "verdict", "a"), {"text": ["a", "b"], "label": "verdict"}),
    ],
)
def test_the_second_sentence_of_a_pair_has_its_own_token_type(tmp_path, task, header, keys):
    data = write_table(tmp_path / "a.tsv", [(*row, "good w1") for row in ROWS], header)
    assert scored(classifier(segment=1), task | keys, data).score == 100
    assert scored(classifier(segment=0), task | keys, data).score == pytest.approx(100 / 3)


def test_unknown_and_missing_labels_and_long_texts_are_counted(tmp_path, task):
    rows = [*ROWS, ("good", "mixed"), ("good", ""), ("", 1), ("good " + "w1 " * 20, 2)]
    result = scored(classifier(), task, write_table(tmp_path / "a.csv", rows))
    assert (result.score, result.images) == (100, len(ROWS) + 1)
    for words in ("no class 'mixed'", "have no label", "have no text", "cut to the 12 tokens"):
        assert words in " ".join(result.notes)


def test_a_language_model_is_scored_as_torch_scores_it(tmp_path, task):
    rng, vocabulary = np.random.default_rng(0), len(WORDS)
    tokens = rng.integers(3, vocabulary, 4 * LENGTH + 1)
    (path := tmp_path / "text.txt").write_text(" ".join(WORDS[n] for n in tokens))
    floats, noise = rng.normal(size=(2, vocabulary, vocabulary)).astype(np.float32)
    info = ModelInfo(
        inputs=[TensorInfo(name="input_ids", dtype="int64", shape=(1, LENGTH))],
        outputs=[TensorInfo(name="logits", dtype="float32", shape=(1, LENGTH, vocabulary))],
        fixed_batch=None,
        text="causal",
    )
    inputs = drawn(info, {"name": "language", "tokenizer": task["tokenizer"]}, path, {})
    result = score_inputs(inputs, lambda x: [(floats + noise / 2)[x]], lambda x: [floats[x]])

    windows = np.concatenate([arrays[0] for arrays, _ in inputs.batches()])
    ours, theirs = (torch.tensor(x[windows]).log_softmax(-1) for x in (floats + noise / 2, floats))
    divergence = torch.kl_div(ours, theirs, log_target=True, reduction=0).sum(-1).mean()
    surprise = torch.nn.functional.nll_loss(ours[:, :-1].mT, torch.tensor(windows[:, 1:]))
    agreement = 100 * (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    assert len(windows) > 1 and 0 < agreement < 100
    assert (result.kl_divergence, result.perplexity, result.top_token_agreement) == pytest.approx(
        (divergence.item(), surprise.exp().item(), agreement.item()), rel=1e-5
    )


def test_of_a_folder_the_validation_split_is_scored(tmp_path, task):
    write_table(tmp_path / "data/train.tsv", [(text, 2 - n) for text, n in ROWS])
    write_table(tmp_path / "data/dev.tsv", ROWS)
    assert scored(classifier(), task, tmp_path / "data").score == 100


@pytest.mark.parametrize(
    ("header", "labels", "keys", "message"),
    [
        (("text", "label"), (1, 2, 3), {}, "numbered from 0 to 2"),
        (("text", "label"), "abc", {}, "does not know most labels"),
        (("text", "label"), CLASSES, {"text": "review"}, "has no column 'review'"),
        (("one", "two"), CLASSES, {}, "not clear which column"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, task, header, labels, keys, message):
    data = write_table(tmp_path / "a.jsonl", [(text, labels[n]) for text, n in ROWS], header)
    with pytest.raises(BitsweepError, match=message):
        scored(classifier(), task | keys, data)


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_recall_against_a_plain_search(tmp_path, task, pooling):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(len(WORDS), 8)).astype(np.float32)
    noisy = table + rng.normal(size=table.shape).astype(np.float32) / 3

    def neighbours(table):
        tokens = table[[[6 + n, 6 + (3 * n + 1) % 40, 1] for n in range(40)]]
        vectors = {"mean": tokens.mean(1), "cls": tokens[:, 0], "max": tokens.max(1)}[pooling]
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(3 * np.eye(40) - vectors @ vectors.T)[:, :10]

    rows = [(f"w{n} w{(3 * n + 1) % 40}",) for n in range(40)]
    data = write_table(tmp_path / "a.csv", rows, ["text"])
    task = {"name": "embedding", "tokenizer": task["tokenizer"], "pooling": pooling}
    floats, row = (lambda ids, *_, each=each: [each[ids]] for each in (table, noisy))
    assert scored(floats, task, data).score == 100
    result = scored(row, task, data, floats)
    shared = map(np.intersect1d, neighbours(table), neighbours(noisy))
    assert result.score == pytest.approx(10 * np.mean([len(each) for each in shared]))
    assert result.judged_by == ("recall@10",) and result.score_change_high < 0


def test_of_equal_texts_any_counts_as_a_neighbour(tmp_path, task):
    data = write_table(tmp_path / "a.csv", [(f"w{n % 3}",) for n in range(45)], ["text"])
    rng, table = np.random.default_rng(0), np.eye(len(WORDS), dtype=np.float32)

    def row(ids, *_):
        return [table[ids] + rng.normal(0, 1e-3, len(WORDS)).astype(np.float32)]

    task = {"name": "embedding", "tokenizer": task["tokenizer"]}
    assert scored(row, task, data, lambda ids, *_: [table[ids]]).score == 100
