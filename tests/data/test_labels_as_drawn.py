"""Boxes and masks that are doubled, stray, turned or soft, and readers that stay linear."""

import json
import os
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter, ImageOps

from bitsweep.data.annotated.masks import are_black_and_white, read_mask
from bitsweep.data.annotated.readers import read_annotated
from bitsweep.data.images.image_set import Entry
from bitsweep.data.images.user_labels import read_user_labels
from bitsweep.support.errors import BitsweepError
from helpers.endless_yaml import ENDLESS
from helpers.painted import (
    SCENES,
    coco_document,
    describe,
    drawn,
    mask_of,
    rectangles,
    score_inputs,
    scored,
    write_coco,
    write_masks,
    write_yolo,
)

DETECTION = {"name": "detection", "head": "yolov10"}
SEGMENTATION = {"name": "segmentation"}
FITTING = SCENES[3]


def detector(pixels):
    corners, classes = rectangles(pixels)
    return [np.column_stack([corners, np.ones(len(classes)), classes]).astype(np.float32)]


def foreground(pixels):
    return [pixels.max(axis=1, keepdims=True)]


def test_a_yolo_line_that_is_written_twice_is_one_object(tmp_path):
    for file in write_yolo(tmp_path).glob("labels/val/*"):
        file.write_text(file.read_text() + file.read_text().replace("\n", "0\n"))
    assert scored(detector, DETECTION, tmp_path).score == 100


def test_boxes_of_no_image_are_counted(tmp_path):
    document = coco_document()
    document["annotations"] += [box | {"image_id": 404} for box in document["annotations"][:2]]
    result = scored(detector, DETECTION, write_coco(tmp_path, document, SCENES[1:]))
    assert "2 boxes have the image_id of no image and are left out, such as '404'" in result.notes
    assert result.score == 100


def test_label_files_of_no_image_are_counted(tmp_path):
    (write_yolo(tmp_path) / "images/val/wide.png").unlink()
    notes = scored(detector, DETECTION, tmp_path).notes
    assert "1 label files have no image and are left out, such as wide.txt" in notes


def test_names_in_a_stated_encoding_are_read_so_when_they_are_scored(tmp_path):
    names = ["rosé", "grün", "bleu"]
    text = f"val: images/val\nnames: [{', '.join(names)}]"
    (write_yolo(tmp_path) / "data.yaml").write_bytes(text.encode("cp1252"))
    info = describe(detector, class_names=names)
    inputs = drawn(info, DETECTION, tmp_path, encoding="cp1252")
    assert score_inputs(inputs, detector, detector).score == 100
    with pytest.raises(BitsweepError, match="line 2 is not valid utf-8"):
        drawn(info, DETECTION, tmp_path)


def turn(path, orientation):
    """Gives the file the tag, and returns what a viewer then shows."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(path).copy().save(path, exif=exif)
    return ImageOps.exif_transpose(Image.open(path))


def corners_of(image):
    return rectangles(np.asarray(image).transpose(2, 0, 1)[None] / 255)[0]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("was_shown", [False, True])
def test_a_turned_photograph_with_its_stored_size_keeps_its_boxes(tmp_path, orientation, was_shown):
    document = coco_document([FITTING])
    shown = turn(write_coco(tmp_path, document, [FITTING]) / "val2017/fitting.png", orientation)
    if was_shown:
        for box, corners in zip(document["annotations"], corners_of(shown).tolist(), strict=True):
            box["bbox"] = [*corners[:2], corners[2] - corners[0], corners[3] - corners[1]]
        (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(document))
    data = read_annotated(str(tmp_path))
    np.testing.assert_allclose(
        data.boxes(data.entries[0], shown.size).corners, corners_of(shown), atol=1e-9
    )
    assert scored(detector, DETECTION, tmp_path).images == 1


@pytest.mark.parametrize(
    ("orientation", "is_tagged"),
    [*((n, True) for n in range(1, 9)), *((n, False) for n in range(5, 9))],
)
def test_a_mask_turns_with_its_photograph(tmp_path, orientation, is_tagged):
    image, mask = (
        write_masks(tmp_path, [FITTING]) / f"{n}/fitting.png" for n in ("images", "masks")
    )
    shown = np.asarray(turn(image, orientation)) // 255 @ [1, 2, 3]
    if is_tagged:
        turn(mask, orientation)
    np.testing.assert_array_equal(read_mask(mask, Entry(str(image))), shown)


def blurred(white):
    """The edge stays where it was: each pixel is still on its side of mid-grey."""
    soft = np.asarray(Image.fromarray(255 * np.uint8(white)).filter(ImageFilter.BoxBlur(1)))
    return np.where(white, np.maximum(soft, 128), np.minimum(soft, 127))


SOFT = {
    "blurred": blurred,
    "nearly white": lambda white: 254 * np.uint8(white),
    "noisy": lambda white: np.uint8(
        np.abs(255 * white - np.random.default_rng(0).integers(0, 6, white.shape))
    ),
    "16 bits": lambda white: 257 * blurred(white).astype(np.uint16),
}


@pytest.mark.parametrize("form", SOFT)
def test_black_and_white_masks_with_soft_edges_keep_their_white(tmp_path, form):
    data = write_masks(tmp_path, [FITTING], lambda mask: Image.fromarray(SOFT[form](mask > 0)))
    assert scored(foreground, SEGMENTATION, data).score == 100
    # Finding nothing has an IoU of 0 for white, and the share of black for black.
    blind = scored(lambda pixels: [0 * pixels[:, :1]], SEGMENTATION, data)
    assert blind.score == pytest.approx(100 * np.mean(mask_of(FITTING) == 0) / 2)


@pytest.mark.parametrize("values", [[0, 1, 1, 255], [0, 1, 2, 255], [0, 1, 100, 255], [0, 1, 1, 1]])
def test_class_numbers_beside_an_ignored_value_are_no_greys(values):
    assert not are_black_and_white([np.array(values)[mask_of(FITTING)]])


@pytest.mark.parametrize("name", ["data.yaml", "mine.yaml"])
@pytest.mark.parametrize("kind", ENDLESS)
def test_a_data_sets_yaml_has_the_limits_of_all_yaml(tmp_path, name, kind):
    text, message = ENDLESS[kind]
    file = (write_yolo(tmp_path) / "data.yaml").rename(tmp_path / name)
    file.write_text(file.read_text() + text)
    with pytest.raises(BitsweepError, match=message):
        read_annotated(str(tmp_path))


def calls(function, *arguments):
    """How many functions it calls, in Python and in C."""
    count = 0

    def add(*_):
        nonlocal count
        count += 1

    sys.setprofile(add)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return count


def frames(root, count, pattern):
    """A folder for each video, with one frame."""
    names = [pattern.format(number) for number in range(count)]
    for name in names:
        os.makedirs(root / os.path.dirname(name))
        (root / name).touch()
    return names


def coco_of_frames(root, count):
    names = frames(root, count, "video{0}/{0}.png")
    images = [{"id": n, "file_name": name} for n, name in enumerate(names)]
    boxes = [{"image_id": n, "category_id": 1, "bbox": [0, 0, 1, 1]} for n in range(count)]
    document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}
    (root / "boxes.json").write_text(json.dumps(document))
    return lambda: read_annotated(str(root / "boxes.json"))


def table_of_frames(root, count):
    names = frames(root, count, "video{}/frame.png")
    rows = "".join(f"{name},{n % 2}\n" for n, name in enumerate(names))
    (root / "labels.csv").write_text(f"file,label\n{rows}")
    return lambda: read_user_labels(str(root), True)


@pytest.mark.parametrize("write", [coco_of_frames, table_of_frames])
def test_four_times_the_images_take_four_times_the_work(tmp_path, write):
    few, many = (calls(write(tmp_path / str(count), count)) for count in (100, 400))
    assert many < 4.5 * few


def test_an_images_boxes_are_found_without_a_look_at_the_others(tmp_path):
    data = coco_of_frames(tmp_path, 1)()
    document = json.loads(data.described_in.read_text())
    document["annotations"] += [document["annotations"][0] | {"image_id": 1}] * 20_000
    document["images"].append({"id": 1, "file_name": "other.png"})
    (tmp_path / "other.png").touch()
    data.described_in.write_text(json.dumps(document))
    data = read_annotated(str(data.described_in))
    assert len(data.boxes(data.entries[0], (1, 1)).corners) == 20_000
    tracemalloc.start()
    found = data.boxes(data.entries[1], (1, 1))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # Comparing every box's image would take a byte for each.
    assert len(found.corners) == 1 and peak < 10_000
