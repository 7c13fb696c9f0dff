"""COCO's JSON and YOLO's files as people keep them, and as they get them wrong."""

import json

import numpy as np
import pytest

from bitsweep.data.annotated.readers import read_annotated
from bitsweep.support.errors import BitsweepError
from helpers.painted import NAMES, SCENES, coco_document, write_coco, write_images, write_yolo

JSON = "annotations/instances_val2017.json"
WIDE = "labels/val/wide.txt"


def objects(path):
    data, sizes = read_annotated(str(path)), {scene.name: scene.size for scene in SCENES}
    found = {entry.stem: data.boxes(entry, sizes[entry.stem]) for entry in data.entries}
    return {
        name: tuple(
            (NAMES.index(data.categories[kind]), *np.round(corners, 2))
            for kind, corners in zip(truth.categories, truth.corners, strict=True)
        )
        for name, truth in found.items()
    }


RIGHT = {scene.name: scene.objects for scene in SCENES}


@pytest.mark.parametrize(
    ("write", "inside"),
    [
        *((write_coco, inside) for inside in (".", "val2017", JSON)),
        *((write_yolo, inside) for inside in (".", "images", "images/val", "data.yaml")),
    ],
)
def test_any_of_a_data_sets_paths_leads_to_its_boxes(tmp_path, write, inside):
    assert objects(write(tmp_path) / inside) == RIGHT


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        (WIDE, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n")),
        (WIDE, lambda text: text.replace(" ", ",")),
        (WIDE, lambda text: text.replace(" ", "\t").replace(".", ",")),
        (WIDE, lambda text: "# class x y w h\n" + text.replace("\n", " 0.9\n")),
        ("data.yaml", lambda text: text.replace("path: .", "path: C:\\data\\mine")),
        ("data.yaml", lambda text: text.replace("val: ", "Val: ../")),
        ("data.yaml", lambda _: "val: images/val\nnames:\n\t2: blue\n\t0: red\n\t1: green\n"),
    ],
)
def test_yolos_files_as_other_tools_write_them(tmp_path, file, edit):
    path = write_yolo(tmp_path) / file
    path.write_bytes(edit(path.read_text()).encode())
    assert objects(tmp_path) == RIGHT


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (WIDE, "0 40 24 64 32", "wide.txt, line 1: 40 is no fraction"),
        (WIDE, "\nred 0.5 0.5 0.1 0.1", "wide.txt, line 2: .*'red'"),
        (WIDE, "0 0.5 0.5 0.1", "it has 4 numbers"),
        (WIDE, "0 0.5 0.5 nan 0.1", "nan is no fraction"),
        ("data.yaml", "train: images/val", "has no key `val`"),
        ("data.yaml", "val: gone", "`val` is gone, which does not exist"),
        ("data.yaml", "val: [", "not valid YAML"),
    ],
)
def test_a_faulty_yolo_file_is_named(tmp_path, file, text, message):
    (write_yolo(tmp_path) / file).write_text(text)
    with pytest.raises(BitsweepError, match=message):
        objects(tmp_path)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, "item 2 of `annotations`"),
        ("annotations", {"bbox": [1, 2, -3, 4]}, "its bbox is"),
        ("images", {"id": 10}, "several images one id"),
        ("images", {"file_name": "wide.png"}, "wide.png is listed twice"),
        ("categories", {"id": "x"}, "item 2 of `categories`"),
    ],
)
def test_a_faulty_coco_item_is_named(tmp_path, key, change, message):
    document = coco_document()
    document[key][1] |= change
    with pytest.raises(BitsweepError, match=message):
        objects(write_coco(tmp_path, document))


def test_a_cut_off_json_is_refused_and_a_missing_image_counted(tmp_path):
    write_coco(tmp_path, coco_document(), SCENES[1:])
    data = read_annotated(str(tmp_path))
    assert len(data.entries) == len(SCENES) - 1 and "wide.png" in data.notes[0]
    (tmp_path / JSON).write_text(json.dumps(coco_document())[:-40])
    with pytest.raises(BitsweepError, match="no valid JSON"):
        objects(tmp_path)


def test_an_image_in_both_splits_does_not_calibrate(tmp_path):
    write_images(write_yolo(tmp_path) / "images/train", SCENES[:2])
    (tmp_path / "data.yaml").write_text("val: images/val\ntrain: images\nnames: [a]\n")
    assert {e.path.split("/")[-2] for e in read_annotated(str(tmp_path)).training} == {"train"}
