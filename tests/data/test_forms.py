"""The same images in every form that people hold ImageNet in."""

import hashlib
import http.server
import shutil
import threading
from functools import partial

import numpy as np
import pytest

from bitsweep.data.images.classes import class_indices
from bitsweep.data.images.readers import read_dataset
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.data import export, inputs_for, write_image, write_listed
from helpers.forms import FORMS, archived, write_parquet, write_shards
from helpers.graphs import Builder

LABELS = [65, 970, 230, 0, 701, 65, 999, 10, 100, 2, 65, 65]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return [
        (write_image(folder / f"ILSVRC2012_val_{i:08}.JPEG", i), label)
        for i, label in enumerate(LABELS, 1)
    ]


@pytest.fixture(scope="module")
def info(tmp_path_factory):
    g = Builder()
    pooled = g("Flatten", g("GlobalAveragePool", g.input(["N", 3, 8, 8])))
    return export(
        g.model(g("MatMul", pooled, np.ones((3, 1000)))), tmp_path_factory.mktemp("model")
    )[1]


def drawn(info, path, name, count):
    inputs = inputs_for(info, name, path, count=count, pooled=True)
    pixels = [arrays[0].tobytes() for arrays, _ in inputs.batches()]
    return sorted(zip(pixels, inputs.labels.tolist(), strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_draw_pixels_and_labels(tmp_path, images, info, form):
    plain, other = (
        FORMS["flat list"](tmp_path / "plain", images),
        FORMS[form](tmp_path / "other", images),
    )
    assert sorted(entry.label for entry in read_dataset(str(other)).entries) == sorted(LABELS)
    for name, count in (("evaluation", 5), ("calibration", 1)):
        assert drawn(info, other, name, count) == drawn(info, plain, name, count)


def test_a_limit_takes_every_class_before_any_twice(tmp_path, info):
    folder = write_listed(tmp_path, [5] * 30 + [6, 7, 8])
    draws = [inputs_for(info, path=folder, count=5, seed=seed) for seed in (0, 0, 1)]
    assert all(sorted(each.labels) == [5, 5, 6, 7, 8] for each in draws)
    assert draws[0].names == draws[1].names != draws[2].names


def test_calibration_reads_an_archive_in_the_order_of_its_draw(tmp_path, images, info):
    plain, packed = (FORMS[form](tmp_path / form, images) for form in ("flat list", "parquet"))
    next(packed.rglob("train*")).unlink()
    first, second = (
        [a[0].tobytes() for a, _ in inputs_for(info, "calibration", path).batches()]
        for path in (plain, packed)
    )
    assert first == second and len(first) == len(LABELS)


@pytest.mark.parametrize(
    "form", ["wnid folders, compressed", "archive and devkit", "parquet", "kaggle zip"]
)
def test_a_cut_off_file_is_named(tmp_path, images, form):
    path = FORMS[form](tmp_path, images)
    file = path if path.is_file() else next(each for each in sorted(path.rglob("*val*.*")))
    file.write_bytes(
        file.read_bytes()[: 4096 if file.suffix == ".tar" else file.stat().st_size // 2]
    )
    with pytest.raises(BitsweepError, match=f"{file.name} is damaged or cut off"):
        read_dataset(str(path))


def test_an_archive_is_never_unpacked_wherever_its_names_point(tmp_path, images):
    members = {
        "../../n01440764/a.JPEG": images[0][0].read_bytes(),
        "/n01440764/b.JPEG": images[1][0].read_bytes(),
    }
    path = archived(tmp_path / "inner/deeper/odd.tar", members)
    assert [entry.label for entry in read_dataset(str(path)).entries] == [0]
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path]


@pytest.mark.parametrize("write", [write_parquet, write_shards])
def test_a_renumbered_subset_needs_its_class_list(tmp_path, write):
    files = [(write_image(tmp_path / f"{label}.png", label), label) for label in range(3)]
    folder = write(tmp_path / "subset", files)
    with pytest.raises(BitsweepError, match=r"subset's own numbers.*classes\.txt"):
        read_dataset(str(folder))
    (folder / "classes.txt").write_text(
        "\ufeffwnid\r\nN03888257 parachute\r\n\r\nn01440764\r\nn01751748\r\n"
    )
    assert [entry.label for entry in read_dataset(str(folder)).entries] == [701, 0, 65]


@pytest.mark.parametrize(("label", "message"), [(-1, "negative labels"), (490, "must be 65")])
def test_wrong_labels_in_shards_are_refused(tmp_path, images, label, message):
    with pytest.raises(BitsweepError, match=message):
        read_dataset(str(write_parquet(tmp_path, [(images[0][0], label)])))


def test_training_images_are_pointed_out(tmp_path):
    write_image(tmp_path / "n01440764_10026.JPEG")
    found = read_dataset(str(tmp_path))
    assert (
        found.entries[0].label == class_indices()["n01440764"]
        and "training images" in found.notes[0]
    )


def test_a_download_is_checked_and_kept(tmp_path, images, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    archive = FORMS["wnid folders, compressed"](tmp_path / "served", images)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        overrides = [
            "dataset=imagenette",
            f"dataset.url=http://127.0.0.1:{server.server_port}/{archive.name}",
        ]
        with pytest.raises(ConfigError, match=r"was not kept: MD5 hash"):
            resolve_sweep(overrides)
        assert not [each for each in (tmp_path / "cache").rglob("*") if each.is_file()]
        overrides.append(
            f"dataset.checksum=sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
        )
        path = resolve_sweep(overrides).splits["evaluation"].path
        server.shutdown()
    shutil.rmtree(archive.parent)
    assert resolve_sweep(overrides).splits["evaluation"].path == path
    assert len(read_dataset(path).entries) == len(LABELS)


@pytest.fixture(scope="module")
def two_inputs(tmp_path_factory):
    g = Builder()
    x, ids = g.input(["N", 4], name="x"), g.input(["N", 4], "int64", "ids")
    return export(g.model(g("Add", x, g("Cast", ids, to=1))), tmp_path_factory.mktemp("two"))[1]


def test_an_npz_is_split_like_images(tmp_path, two_inputs):
    np.savez(
        tmp_path / "a.npz", x=np.arange(80.0).reshape(20, 4), ids=np.ones((20, 1, 4), np.int32)
    )
    splits = [
        inputs_for(two_inputs, name, tmp_path / "a.npz", pooled=True)
        for name in ("calibration", "evaluation")
    ]
    firsts = [[arrays[0][0, 0] for arrays, _ in each.batches()] for each in splits]
    assert len(firsts[0]) == 2 and sorted(firsts[0] + firsts[1]) == list(range(0, 80, 4))
    assert [array.dtype for array in splits[0].sample(0)] == [np.float32, np.int64]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((2, 4))}, "no array 'ids'"),
        ({"x": np.ones((2, 5)), "ids": np.ones((2, 4))}, r"must be \[SAMPLES, 4\]"),
        ({"x": np.ones((2, 4)), "ids": np.full((2, 4), 0.5)}, "must be int64"),
        ({"x": np.ones((2, 4)), "ids": np.ones((3, 4))}, r"\[2, 3\] samples"),
        ({"x": np.array([{}]), "ids": np.ones((3, 4))}, "not a readable .npz"),
    ],
)
def test_an_npz_that_does_not_fit_is_refused(tmp_path, two_inputs, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(BitsweepError, match=message):
        inputs_for(two_inputs, path=tmp_path / "a.npz")
