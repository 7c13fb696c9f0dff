"""`predict` replaces only its own unchanged files, and checks that before any work."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bitsweep.results.library import append_info, read_info
from helpers.data import export, write_image
from helpers.graphs import Builder, reference
from helpers.predicting import draw, predicted, refusal, stand_in


@pytest.fixture
def batches(tmp_path, monkeypatch):
    """Those that model.so, a segmenter, has run."""
    monkeypatch.chdir(tmp_path)
    g = Builder()
    export(graph := g.model(g("Neg", g.input([1, 3, 16, 16], name="x"))), tmp_path)
    for name in "ab":
        write_image(Path(f"images/{name}.png"))
    np.savez("in.npz", x=np.ones((2, 3, 16, 16), np.float32))
    draw(tmp_path, "check", task="segmentation")
    library, batches = stand_in(tmp_path, monkeypatch, lambda arrays: reference(graph, *arrays))
    append_info(library, read_info(library).model_copy(update={"passes": ("record_workloads",)}))
    return batches


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("images --masks masks", "masks/b.png exists"),
        ("images --masks images", "a.png is an input too"),
        ("images --masks notes.txt", "is a file"),
        ("in.npz --output in.npz", "in.npz is an input too"),
        ("in.npz --output model.so", "model.so is an input too"),
        ("in.npz --output notes.txt", "notes.txt exists"),
        ("in.npz --output new.npz --workloads notes.txt", "notes.txt exists"),
        ("in.npz --output new.npz --workloads new.npz", "would be written twice"),
    ],
)
def test_a_users_file_is_never_replaced(batches, capsys, arguments, message):
    write_image(Path("masks/b.png"))
    Path("notes.txt").write_text("mine")

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    assert message in refusal(capsys, "model.so", *arguments.split())
    assert files() == before and not batches


@pytest.mark.parametrize(
    ("arguments", "file"),
    [("images --masks masks", "masks/b.png"), ("in.npz --output out.npz", "out.npz")],
)
def test_its_own_output_is_replaced_until_it_is_edited(batches, capsys, arguments, file):
    for _ in range(2):
        predicted(capsys, "model.so", *arguments.split())
    if file.endswith(".png"):
        assert Image.open(file).size == Image.open("images/b.png").size
    else:
        assert np.array_equal(np.load(file)["neg0"], -np.load("in.npz")["x"])
    Path(file).write_bytes(b"edited")
    assert "was changed since" in refusal(capsys, "model.so", *arguments.split())
    assert Path(file).read_bytes() == b"edited"
