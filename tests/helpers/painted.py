"""Pictures of red, green and blue rectangles, with their labels in every form.

The models here find the rectangles in the pixels that they are given. So they are right only if
the image is placed in the input, and the answer mapped back, in the same way.
"""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from bitsweep.data.settings import Split
from bitsweep.results.accuracy import Accuracy
from bitsweep.results.model import ModelInfo, TensorInfo
from bitsweep.results.task import StatedTask
from bitsweep.tasks.preprocess import draw_inputs
from bitsweep.tasks.table import task_of

NAMES = ("red", "green", "blue")
WIDTH, HEIGHT = 96, 64
"""Of the models' input."""
LETTERBOX = {"crop_mode": "letterbox", "pad_value": 0, "mean": [0, 0, 0], "std": [1, 1, 1]}


class Scene(NamedTuple):
    """Each object is a class, then left, top, right and bottom."""

    name: str
    size: tuple[int, int]
    objects: tuple[tuple[int, int, int, int, int], ...]


SCENES = (
    Scene("wide", (192, 64), ((0, 8, 8, 72, 40), (1, 96, 16, 176, 56))),
    Scene("tall", (64, 128), ((1, 8, 8, 56, 40), (2, 16, 64, 40, 120))),
    Scene("small", (48, 16), ((2, 2, 2, 20, 12), (0, 26, 4, 44, 14))),
    Scene("fitting", (96, 64), ((0, 0, 0, 30, 30), (1, 32, 8, 60, 60), (2, 70, 20, 96, 64))),
    Scene("empty", (96, 32), ()),
)


def mask_of(scene):
    """The background is 0, and the colours follow."""
    mask = np.zeros(scene.size[::-1], np.uint8)
    for kind, left, top, right, bottom in scene.objects:
        mask[top:bottom, left:right] = kind + 1
    return mask


def write_images(folder, scenes=SCENES):
    folder.mkdir(parents=True, exist_ok=True)
    colours = np.vstack([np.zeros(3), 255 * np.eye(3)]).astype(np.uint8)
    for scene in scenes:
        Image.fromarray(colours[mask_of(scene)]).save(folder / f"{scene.name}.png")
    return folder


def coco_document(scenes=SCENES, categories=None):
    """`categories` are the colours' names by id."""
    categories = categories or dict(zip((3, 7, 20), NAMES, strict=True))
    ids, images, boxes = list(categories), [], []
    for number, (name, (width, height), objects) in enumerate(scenes, 10):
        images.append({"id": number, "file_name": f"{name}.png", "width": width, "height": height})
        for kind, x, y, right, bottom in objects:
            box = {"bbox": [x, y, right - x, bottom - y], "iscrowd": 0}
            boxes.append(
                {"id": len(boxes) + 1, "image_id": number, "category_id": ids[kind], **box}
            )
    listed = [{"id": id, "name": name} for id, name in categories.items()]
    return {"images": images, "annotations": boxes, "categories": listed}


def write_coco(root, document=None, scenes=SCENES):
    write_images(root / "val2017", scenes)
    (root / "annotations").mkdir(exist_ok=True)
    text = json.dumps(document or coco_document(scenes))
    (root / "annotations/instances_val2017.json").write_text(text)
    return root


def write_labels(folder, scenes=SCENES, as_polygons=False):
    """An image without objects gets no file."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, size, objects in (scene for scene in scenes if scene.objects):
        lines = []
        for kind, *corners in objects:
            x0, y0, x1, y1 = np.divide(corners, size * 2)
            x, y = (x0 + x1) / 2, (y0 + y1) / 2
            numbers = (x, y0, x1, y, x, y1, x0, y) if as_polygons else (x, y, x1 - x0, y1 - y0)
            lines.append(" ".join([str(kind), *(f"{each:.6f}" for each in numbers)]) + "\n")
        (folder / f"{name}.txt").write_text("".join(lines))


def write_yolo(root, scenes=SCENES, as_polygons=False):
    write_images(root / "images/val", scenes)
    write_labels(root / "labels/val", scenes, as_polygons)
    (root / "data.yaml").write_text(f"path: .\nval: images/val\nnames: [{', '.join(NAMES)}]\n")
    return root


def write_masks(root, scenes=SCENES, as_image=Image.fromarray):
    write_images(root / "images", scenes)
    (root / "masks").mkdir(exist_ok=True)
    for scene in scenes:
        as_image(mask_of(scene)).save(root / f"masks/{scene.name}.png")
    return root


def rectangles(pixels, order=(0, 1, 2)):
    """The corners and the class of each colour in an input. `order` gives each colour's class."""
    corners, classes = [], []
    for kind, is_lit in zip(order, pixels[0] > 0.5, strict=True):
        if len((lit := np.nonzero(is_lit))[0]):
            corners.append([lit[1].min(), lit[0].min(), lit[1].max() + 1, lit[0].max() + 1])
            classes.append(kind)
    return np.reshape(corners, (-1, 4)).astype(np.float32), np.array(classes, int)


def describe(model, shape=(1, 3, HEIGHT, WIDTH), dtype="float32", **facts):
    """Of a function from an input to a list of outputs."""
    outputs = [
        TensorInfo(name=f"output{number}", dtype=str(each.dtype), shape=each.shape)
        for number, each in enumerate(model(np.zeros(shape, dtype)))
    ]
    image = TensorInfo(name="image", dtype=dtype, shape=shape)
    return ModelInfo(inputs=(image,), outputs=tuple(outputs), fixed_batch=None, **facts)


def drawn(info, task, path, preprocessing=LETTERBOX, name="evaluation", **split):
    split = Split(name=name, path=str(path), **split)
    return draw_inputs(split, preprocessing, info, task=task and StatedTask.model_validate(task))


def scored(model, task, path, preprocessing=LETTERBOX, floats=None, **facts):
    """The float model is the model itself, unless it is given."""
    floats = floats or model
    return score_inputs(drawn(describe(floats, **facts), task, path, preprocessing), model, floats)


def score_inputs(inputs, model, floats):
    """As the accuracy step does."""
    batches = [arrays for arrays, _ in inputs.batches()]
    classes = [floats(*arrays)[0].argmax() for arrays in batches if inputs.model.classes]
    scorer = task_of(inputs.model)(inputs, classes)
    for index, arrays in enumerate(batches):
        scorer.add([index], arrays, model(*arrays), floats(*arrays))
    scorer.score(result := Accuracy(settings={}, images=len(inputs), notes=inputs.notes))
    return result
