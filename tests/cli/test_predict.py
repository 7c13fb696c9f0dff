"""`bitsweep predict` says of a library's outputs only what is known."""

from pathlib import Path

import numpy as np
import pytest

from bitsweep.cli import main
from bitsweep.compiler.emit.build import compile_model
from bitsweep.results.library import LibraryInfo, append_info, read_info
from bitsweep.targets.cpu_features import resolve
from helpers.compiling import THREADS, pass_list
from helpers.data import export
from helpers.graphs import Builder
from helpers.stored import write_result


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", x=[[3.0, 1.0, -0.5], [0.0, 0.25, 1.0]])


def compile_doubling(ending):
    g, target = Builder(), Path("host.json")
    files = export(g.model(ending(g, g("Mul", g.input([1, 3]), 2))), Path())
    write_result(target, {}, {"llvm": resolve("host"), "threads": THREADS, "cpu_flags": []})
    compile_model(*files, target, None, pass_list("O3"), 1, Path("model.so"), Path("c.json"))


@pytest.mark.parametrize(
    ("ending", "line"),
    [
        (lambda g, y: y, "  mul0: 6, 2, -1"),
        (lambda g, y: g("Softmax", y), f"  {1 / (1 + np.exp(-4) + np.exp(-7)):6.1%}  class 0"),
        (lambda g, y: g("ArgMax", y, axis=1), "  class 0"),
    ],
    ids=["regression", "softmax", "winner"],
)
def test_only_a_classifier_prints_classes(capsys, ending, line):
    compile_doubling(ending)
    assert main(["predict", "model.so", "in.npz"]) == 0
    assert capsys.readouterr().out.splitlines()[:2] == ["row 0", line]


def test_a_library_of_the_first_release_is_refused(capsys):
    compile_doubling(lambda g, y: y)
    keys = {"model", "tokenizer", "decoder", "preprocessing", "batch", "passes", "target"}
    described = read_info(Path("model.so"))
    append_info(Path("model.so"), LibraryInfo(**described.model_dump(include=keys)))
    assert main(["predict", "model.so", "in.npz"]) == 2
    assert "an earlier release's, and cannot run. Compile it again" in capsys.readouterr().err


def test_a_language_model_that_cannot_generate_says_why(capsys):
    compile_doubling(lambda g, y: y)
    described = read_info(Path("model.so"))
    described.model = described.model.model_copy(update={"text": "causal"})
    described.why_no_generation = "it has a state-space layer"
    append_info(Path("model.so"), described)
    assert main(["predict", "model.so", "Once upon"]) == 2
    message = capsys.readouterr().err
    assert "decode, because it has a state-space layer. For its logits" in message
    assert main(["predict", "model.so", "in.npz", "--output", "out.npz"]) == 0
    assert np.load("out.npz")["mul0"].tolist() == [[6, 2, -1], [0, 0.5, 2]]
