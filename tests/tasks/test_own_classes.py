"""A classifier of five classes of the user's, on every form of labels."""

import json

import numpy as np
import pytest

from bitsweep.support.errors import BitsweepError
from helpers.data import write_image
from helpers.painted import scored

NAMES = ("daisy", "dandelion", "rose", "sun flower", "tulip")
TASK = {"name": "classification"}
PLAIN = {"mean": [0, 0, 0], "std": [1, 1, 1]}
LABELS = [index % 5 for index in range(20)]


def classifier(order=range(5)):
    """An image's grey level tells its class."""
    return lambda pixels: [-np.abs(pixels.mean() * 255 / 50 - np.float32([order]))]


def paint(path, label):
    write_image(path, colour=(50 * label,) * 3)


def folders(root, names=NAMES):
    for index, label in enumerate(LABELS):
        paint(root / names[label] / f"{index}.png", label)
    return root


def listed(root, names=NAMES):
    for index, label in enumerate(LABELS):
        paint(root / f"{index}.png", label)
    lines = "".join(f"{index}.png,{names[label]}\n" for index, label in enumerate(LABELS))
    (root / "labels.csv").write_text(f"file,label\n{lines}")
    return root


def arrays(root):
    images = np.float32(LABELS)[:, None, None, None] * np.full((3, 64, 96), 50 / 255, np.float32)
    np.savez(root / "data.npz", image=images, label=LABELS)
    return root / "data.npz"


FORMS = {
    "folders": folders,
    "a split": lambda root: folders(root / "val").parent,
    "numbered folders": lambda root: folders(root, "01234"),
    "a list of names": listed,
    "a list of numbers": lambda root: listed(root, range(5)),
    "arrays": arrays,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_right_model_scores_100_and_one_with_two_classes_swapped_60(tmp_path, form):
    data, right = FORMS[form](tmp_path), classifier()
    result = scored(right, TASK, data, PLAIN)
    assert (result.metric, result.score, result.top1, result.images) == ("top1", 100, 100, 20)
    swapped = scored(classifier((1, 0, 2, 3, 4)), TASK, data, PLAIN, floats=right)
    assert (swapped.score, swapped.score_change) == (60, -40)
    assert swapped.score_change_low < -40 < swapped.score_change_high < 0


@pytest.mark.parametrize(
    ("file", "write"),
    [
        ("a.txt", "\n".join),
        ("a.txt", lambda names: "\r\n".join(f"{n}: {name}" for n, name in enumerate(names))),
        ("a.json", json.dumps),
        ("a.json", lambda names: json.dumps({name: n for n, name in enumerate(names)})),
    ],
)
def test_a_file_of_classes_gives_the_outputs_order(tmp_path, file, write):
    (tmp_path / file).write_text(write(["Tulip", "Sun_Flower", "rose", "dandelion", "daisy"]))
    task = TASK | {"classes": str(tmp_path / file)}
    assert scored(classifier((4, 3, 2, 1, 0)), task, folders(tmp_path / "val"), PLAIN).score == 100


@pytest.mark.parametrize(("names", "top1"), [(NAMES, 100), ("abcdd", None)])
def test_a_folder_for_each_output_needs_no_task(tmp_path, names, top1):
    assert scored(classifier(), None, folders(tmp_path, names), PLAIN).top1 == top1


def test_a_label_that_the_model_does_not_know_is_left_out(tmp_path):
    paint(folders(tmp_path) / "weed/a.png", 0)
    result = scored(classifier(), TASK | {"classes": NAMES}, tmp_path, PLAIN)
    assert (result.score, result.images) == (100, 20) and "'weed'" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("write", "classes", "message"),
    [
        (lambda root: folders(root, "abcdd"), (), "has 4 class folders .* model has 5"),
        (lambda root: listed(root, range(1, 6)), (), "numbered from 0 to 4"),
        (folders, tuple("abcde"), "does not know most labels"),
        (folders, NAMES[:3], "has 3 names, and the model has 5"),
    ],
)
def test_labels_that_cannot_be_paired_are_refused(tmp_path, write, classes, message):
    with pytest.raises(BitsweepError, match=message):
        scored(classifier(), TASK | {"classes": classes}, write(tmp_path), PLAIN)
