"""Wherever the model and the data both name their classes, the names pair them, not the order."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from PIL import Image

from bitsweep.data.class_names import read_class_names
from bitsweep.data.images.classes import class_indices, class_names
from bitsweep.models.onnx_metadata import metadata_facts
from bitsweep.support.errors import BitsweepError
from helpers.data import export, write_image
from helpers.graphs import residual_network
from helpers.painted import (
    NAMES,
    SCENES,
    coco_document,
    describe,
    drawn,
    rectangles,
    scored,
    write_coco,
    write_masks,
    write_yolo,
)

DETECTION = {"name": "detection", "head": "boxes"}
SEGMENTATION = {"name": "segmentation"}
PLAIN = {"mean": [0, 0, 0], "std": [1, 1, 1]}
UNRESIZED = [SCENES[3]]


def detector(order=(0, 1, 2), count=3):
    """`order` gives the class of red, of green and of blue."""

    def model(pixels):
        corners, classes = rectangles(pixels, order)
        boxes, scores = np.zeros((1, 3, 4), np.float32), np.zeros((1, 3, count), np.float32)
        boxes[0, : len(classes)] = corners
        scores[0, np.arange(len(classes)), classes] = 0.9
        return [boxes, scores]

    return model


def segmenter(classes):
    def model(pixels):
        maps = dict(zip(NAMES, pixels[0], strict=True))
        return [
            np.stack([maps.get(name, np.full_like(pixels[0, 0], 0.5)) for name in classes])[None]
        ]

    return model


def classifier(order):
    """Output i is highest for the grey level 50 * order[i]."""
    return lambda pixels: [-np.abs(pixels.mean() * 255 / 50 - np.float32([order]))]


def with_names(text):
    model = residual_network(classes=3)
    onnx.helper.set_model_props(model, {"names": text})
    return model


@pytest.mark.parametrize(
    "text",
    [
        """{0: 'blue', 1: "it's", 2: 'red'}""",
        """{2: 'red', 0: 'blue', 1: "it's"}""",
        """['blue', "it's", 'red']""",
        """{"0": "blue", "1": "it's", "2": "red"}""",
    ],
)
def test_ultralytics_names_are_read_from_the_metadata(text):
    assert metadata_facts(with_names(text)) == {"class_names": ("blue", "it's", "red")}


@pytest.mark.parametrize("text", ["", "red", "{1: 'red'}", "[" * 5000, "print(1)", "[['red']]"])
def test_names_that_are_no_list_get_a_note(text):
    (note,) = metadata_facts(with_names(text))["notes"]
    assert "set task.classes" in note


def test_an_exported_file_keeps_its_names(tmp_path):
    _, info = export(with_names("{0: 'blue', 1: 'green', 2: 'red'}"), tmp_path)
    assert json.loads(info.read_text())["model"]["class_names"] == ["blue", "green", "red"]


@pytest.mark.parametrize("write", [write_coco, write_yolo])
def test_a_detectors_names_outrank_the_datas_order(tmp_path, write):
    names = ("blue", "red", "green")
    assert scored(detector((1, 2, 0)), DETECTION, write(tmp_path), class_names=names).score == 100


@pytest.mark.parametrize(
    ("stated", "listed"),
    [
        (["10", "100", "20"], ["20", "10", "100"]),
        (["0", "1", "2"], ["2", "0", "1"]),
        (["class1", "class2", "class3"], ["class3", "class1", "class2"]),
        (["a", "A", "Na"], ["Na", "a", "A"]),
        (["1", "-1", "1/2"], ["1/2", "1", "-1"]),
    ],
)
def test_names_that_look_like_numbers_or_like_each_other_are_names(tmp_path, stated, listed):
    data = write_coco(tmp_path, coco_document(categories=dict(enumerate(listed))))
    assert scored(detector((2, 0, 1)), DETECTION | {"classes": stated}, data).score == 100


def test_placeholders_take_the_datas_names_with_a_note(tmp_path):
    names = ("LABEL_0", "LABEL_1", "LABEL_2")
    result = scored(detector(), DETECTION, write_coco(tmp_path), class_names=names)
    assert result.score == 100 and "are taken in the data's order" in " ".join(result.notes)


def test_a_json_of_numeric_names_by_index_keeps_its_names(tmp_path):
    (file := tmp_path / "classes.json").write_text('{"1": 0, "2": 1, "3": 2}')
    assert read_class_names(file) == ("1", "2", "3")


def roboflow(root, says_so=True):
    document = coco_document(categories=dict(enumerate(NAMES, 1)))
    document["categories"].insert(0, {"id": 0, "name": "colours"})
    for category in document["categories"] if says_so else ():
        category["supercategory"] = "colours" if category["id"] else "none"
    return write_coco(root, document)


@pytest.mark.parametrize("says_so", [True, False])
def test_roboflows_supercategory_is_a_class_only_if_the_model_has_room(tmp_path, says_so):
    data = roboflow(tmp_path, says_so)
    assert drawn(describe(detector()), DETECTION, data).model.class_names == NAMES
    assert scored(detector(), DETECTION, data).score == 100
    assert scored(detector((1, 2, 3), count=4), DETECTION, data).score == 100


def test_a_head_that_does_not_show_its_classes_skips_the_supercategory(tmp_path):
    def model(pixels):
        corners, classes = rectangles(pixels)
        return [np.column_stack([corners, np.ones(len(classes)), classes]).astype(np.float32)]

    assert scored(model, DETECTION, roboflow(tmp_path)).score == 100


@pytest.mark.parametrize("folder", [".", "labels", "labels/val", "images/val"])
@pytest.mark.parametrize("path", [".", "images/val"])
def test_the_nearest_list_of_classes_wins(tmp_path, folder, path):
    data = write_yolo(tmp_path / "sets/mine")
    (data / "data.yaml").unlink()
    for above in (tmp_path, tmp_path / "sets", data):
        (above / "classes.txt").write_text("blue\nred\ngreen\n")
    (tmp_path / "sets/data.yaml").write_text("val: other\nnames: [blue, red, green]\n")
    (data / folder / "classes.txt").write_text("\n".join(NAMES))
    assert scored(detector(), DETECTION | {"classes": NAMES}, data / path).score == 100


@pytest.mark.parametrize(
    ("classes", "listed", "options"),
    [
        (["blue", "background", "red", "green"], ["background", *NAMES], {}),
        (["__background__", "blue", "red", "green"], ["unlabelled", *NAMES], {}),
        (["other", "blue", "red", "green"], ["background", *NAMES], {}),
        (["background", "blue", "red", "green"], NAMES, {}),
        (["other", *NAMES], NAMES, {}),
        (["blue", "red", "green"], NAMES, {"first_class": 1}),
        (["blue", "red", "green"], ["void", *NAMES], {"first_class": 1}),
    ],
)
def test_a_segmenters_classes_pair_by_name(tmp_path, classes, listed, options):
    (write_masks(tmp_path, UNRESIZED) / "classes.txt").write_text("\n".join(listed))
    task = SEGMENTATION | {"classes": classes} | options
    result = scored(segmenter(classes), task, tmp_path)
    assert (result.score, [note for note in result.notes if "left out" in note]) == (100, [])
    wrong = [{"red": "blue", "blue": "red"}.get(name, name) for name in classes]
    assert scored(segmenter(wrong), task, tmp_path).score <= 50


def test_a_masks_class_that_the_segmenter_lacks_is_named(tmp_path):
    classes = ["background", "blue", "purple", "red"]
    (write_masks(tmp_path, UNRESIZED) / "classes.txt").write_text("background\nred\ngreen\nblue")
    result = scored(segmenter(classes), SEGMENTATION | {"classes": classes}, tmp_path)
    assert result.score == 100 and "left out, such as 'green'" in " ".join(result.notes)


def greys(root, names):
    for level, name in enumerate(names):
        for number in range(3):
            write_image(root / name / f"{level}-{number}.png", colour=(50 * level,) * 3)
    return root


@pytest.mark.parametrize("task", [None, "classification"])
@pytest.mark.parametrize("folders", [("cat", "dog", "fox"), ("cat", "dog")])
def test_a_classifiers_names_outrank_the_folders_order(tmp_path, task, folders):
    data, names = greys(tmp_path, folders), ("fox", "cat", "dog")
    assert scored(classifier((2, 0, 1)), task, data, PLAIN, class_names=names).top1 == 100


def test_a_classifier_whose_names_do_not_count_its_outputs_is_refused(tmp_path):
    data = greys(tmp_path, ("cat", "dog"))
    with pytest.raises(BitsweepError, match="names 2 classes, and has 3"):
        scored(classifier((2, 0, 1)), "classification", data, PLAIN, class_names=("cat", "dog"))


def numbered_table(root):
    images = sorted(greys(root, "012").glob("*/*.png"))
    rows = "".join(f"{path.relative_to(root)},{path.parent.name}\n" for path in images)
    (root / "labels.csv").write_text(f"file,label\n{rows}")


@pytest.mark.parametrize("write", [numbered_table, partial(greys, names="012")])
def test_numbered_labels_mean_what_the_datas_list_says(tmp_path, write):
    write(tmp_path)
    (tmp_path / "classes.txt").write_text("fox\ncat\ndog\n")
    task = {"name": "classification", "classes": ["cat", "dog", "fox"]}
    assert scored(classifier((1, 2, 0)), task, tmp_path, PLAIN).top1 == 100
    assert scored(classifier((0, 1, 2)), "classification", tmp_path, PLAIN).top1 == 100


@pytest.mark.parametrize("spelling", ["wnids", "words"])
@pytest.mark.parametrize("moved", [3, 1000])
def test_imagenets_classes_in_another_order_pair_by_name(tmp_path, spelling, moved):
    wnids = list(class_indices())
    names = wnids if spelling == "wnids" else [name.split(",")[0] for name in class_names()]
    order = [*np.roll(np.arange(moved), 1), *range(moved, 1000)]
    for level, wnid in enumerate(wnids[:5]):
        (tmp_path / wnid).mkdir()
        Image.new("RGB", (9, 9), (50 * level,) * 3).save(tmp_path / wnid / f"{level}.png")
    facts = {"class_names": tuple(names[index] for index in order)}
    result = scored(classifier(order), None, tmp_path, PLAIN, **facts)
    assert (result.top1, result.images) == (100, 5)
