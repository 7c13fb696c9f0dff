"""The task `detection`'s keys, and the heads that read a detector's outputs as boxes."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from bitsweep.data.annotated.classes import is_object
from bitsweep.models.image_input import input_size
from bitsweep.results.model import ModelInfo
from bitsweep.results.preprocessing import ANY_CASE, Preprocessing
from bitsweep.support.errors import BitsweepError
from bitsweep.support.settings import Count, Finite, Settings
from bitsweep.support.user_code import loading

Outputs = Sequence[np.ndarray]
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
_SELECTED = 300
"""How many boxes Ultralytics' models give when they choose them inside the graph."""
_Share = Annotated[Finite, Field(ge=0, le=1)]


def _require_head(head: object) -> object:
    is_custom = isinstance(head, dict) and isinstance(head.get("_target_"), str)
    if not is_custom and not (isinstance(head, str) and head in _HEADS):
        raise ValueError(f"it must be one of {', '.join(_HEADS)}, or {{_target_: MODULE.NAME}}")
    return head


class DetectionOptions(Settings):
    """`iou` and `multi_label` default to the head's own. An `iou` of 1 suppresses nothing.

    `class_count` is for a head whose outputs do not show it. `activation` is for `detr`, and
    `box_units` for all the others.
    """

    head: Annotated[Any, ANY_CASE, AfterValidator(_require_head)] = None
    confidence: _Share = 0.001
    iou: _Share | None = None
    multi_label: bool | None = None
    max_detections: Count = 300
    class_count: Count | None = None
    box_units: Annotated[Literal["pixels", "fractions"], ANY_CASE] = "pixels"
    activation: Annotated[Literal["softmax", "sigmoid"], ANY_CASE] = "softmax"


class Boxes(NamedTuple):
    """`corners` are left, top, right and bottom. Without `classes`, `scores` has one for each."""

    corners: np.ndarray
    scores: np.ndarray
    classes: np.ndarray | None = None


class Detector:
    """A model with its head. `size` is its input's width and height."""

    def __init__(self, model: ModelInfo, preprocessing: Preprocessing | None) -> None:
        self.model = model
        self.options = options = DetectionOptions(**model.task.options if model.task else {})
        if not model.takes_images:
            raise BitsweepError("A detector must take one image. Remove the model's `task`.")
        if options.head is None:
            raise BitsweepError(
                f"task.head is missing. Say how to read the outputs: {', '.join(_HEADS)}, or "
                "{_target_: MODULE.NAME}."
            )
        self.size = input_size(model.inputs[0], preprocessing or Preprocessing())
        self._is_custom = isinstance(options.head, dict)
        self.stated_count = len(model.class_names) or options.class_count
        if self._is_custom:
            self._head = _Head(_custom, 0.65, True, "")
        else:
            self._head = _HEADS["yolov10" if _is_end_to_end(self) else options.head]
        self.clips = self._head.clips
        self.iou = self._head.iou if options.iou is None else options.iou
        is_multiple = self._head.multi_label or options.activation == "sigmoid"
        self.multi_label = is_multiple if options.multi_label is None else options.multi_label

    def class_count(self) -> int | None:
        """From the outputs' shapes if they show it, which also finds a wrong head early."""
        if self._is_custom:
            return self.stated_count
        boxes = self.boxes([np.zeros(output.shape, output.dtype) for output in self.model.outputs])
        return boxes.scores.shape[1] if boxes.classes is None else self.stated_count

    def boxes(self, outputs: Outputs) -> Boxes:
        """Of one image, in the input's pixels."""
        with np.errstate(over="ignore", invalid="ignore"):
            boxes = self._head.read(self, outputs)
        if boxes is None:
            shapes = ", ".join(str(list(output.shape)) for output in outputs)
            raise BitsweepError(
                f"task.head {self.options.head} reads {self._head.reads}, but the outputs are "
                f"{shapes}. Choose another head, or write one."
            )
        if boxes.classes is None and self.stated_count not in (None, boxes.scores.shape[1]):
            raise BitsweepError(
                f"The head gives scores for {boxes.scores.shape[1]} classes, where "
                f"{self.stated_count} are expected. Check task.head, and task.classes or "
                "task.class_count."
            )
        if self.options.box_units == "fractions" or self.options.head == "detr":
            return boxes._replace(corners=boxes.corners * (self.size * 2))
        return boxes

    def require_fitting(self, outputs: Outputs) -> None:
        """Six columns can be read in two ways, which only the float model's values tell apart."""
        boxes = _yolov10(self, outputs)
        if self._head.read not in (_yolov5, _yolov8, _yolov10) or not boxes:
            return
        last = np.asarray(boxes.classes)
        are_whole = not (np.abs(last - np.rint(last)) > 0).any()
        shape = f"The output {list(outputs[0].shape)} of task.head {self.options.head}"
        if self._head.read is _yolov10 and not are_whole:
            raise BitsweepError(
                f"{shape} has the shape of yolov10's corners, score and class, but its last column "
                "holds no class numbers. Choose another head, or write one."
            )
        has_classes = are_whole and last.max(initial=0) > 1
        if self._head.read is not _yolov10 and has_classes and self.class_count() in (1, 2):
            raise BitsweepError(f"{shape} ends in class numbers, not scores. Use the head yolov10.")

    @cached_property
    def empty_classes(self) -> list[int]:
        """Those that stand for no object."""
        return [index for index, name in enumerate(self.model.class_names) if not is_object(name)]

    @cached_property
    def custom_head(self) -> Callable[..., Any]:
        """A class is made with the other keys, and a function gets them with each call."""
        from hydra.utils import get_object, instantiate

        target = self.options.head["_target_"]
        with loading(target):
            make = partial(instantiate, self.options.head, _convert_="all")
            head: Callable[..., Any] = make(_partial_=not isinstance(get_object(target), type))
        return head


def _tables(outputs: Outputs) -> list[np.ndarray]:
    """Those that are a table of numbers, without their batch axis."""
    return [
        output.reshape(output.shape[-2:]).astype(np.float32)
        for output in outputs
        if output.ndim == 2 or (output.ndim == 3 and len(output) == 1)
    ]


def _corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


@cache
def _cells(size: tuple[int, int], strides: tuple[int, ...]) -> np.ndarray:
    """The column, the row and the stride of each cell of the grids."""
    grids = []
    for stride in strides:
        rows, columns = np.indices([-(-side // stride) for side in size[::-1]]).reshape(2, -1)
        grids.append(np.column_stack([columns, rows, np.full_like(rows, stride)]))
    return np.vstack(grids).astype(np.float32)


def _is_grid(count: int, size: tuple[int, int]) -> bool:
    """Whether there are one or three boxes for each cell of the usual grids."""
    cells = [len(_cells(size, strides)) for strides in _STRIDES]
    return count in cells or count / 3 in cells


def _is_end_to_end(detector: Detector) -> bool:
    """Whether a YOLO gives chosen boxes in six columns, and not a candidate for each cell."""
    extra = {"yolov5": 5, "yolov8": 4}.get(detector.options.head)
    shapes = [tensor.shape[-2:] for tensor in detector.model.outputs if len(tensor.shape) in (2, 3)]
    if extra is None or not shapes or shapes[0][1] != 6:
        return False
    rows = shapes[0][0]
    if detector.stated_count not in (None, 6 - extra):
        return detector.stated_count != rows - extra
    # Six columns are also the usual form of a yolov5 with one class.
    return not _is_grid(rows, detector.size) and (extra == 4 or rows == _SELECTED)


def _yolo_rows(detector: Detector, outputs: Outputs, extra: int, turn: bool) -> np.ndarray | None:
    """Exporters put the boxes on either axis. `turn` is the family's usual way."""
    if not (tables := _tables(outputs)):
        return None
    usual = tables[0].T if turn else tables[0]

    def evidence(rows: np.ndarray) -> tuple[bool, bool]:
        return rows.shape[1] - extra == detector.stated_count, _is_grid(len(rows), detector.size)

    rows = max((usual, usual.T), key=evidence)
    # With masks or keypoints, chosen boxes have more than six columns.
    are_chosen = len(tables[0]) == _SELECTED and not any(evidence(rows))
    return rows if rows.shape[1] > extra and not are_chosen else None


def _yolov5(detector: Detector, outputs: Outputs) -> Boxes | None:
    if (rows := _yolo_rows(detector, outputs, 5, turn=False)) is None:
        return None
    return Boxes(_corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:5] * rows[:, 5:])


def _yolov8(detector: Detector, outputs: Outputs) -> Boxes | None:
    if (rows := _yolo_rows(detector, outputs, 4, turn=True)) is None:
        return None
    return Boxes(_corners(rows[:, :2], rows[:, 2:4]), rows[:, 4:])


def _yolov10(detector: Detector, outputs: Outputs) -> Boxes | None:
    rows = next((table for table in _tables(outputs) if table.shape[1] == 6), None)
    return None if rows is None else Boxes(rows[:, :4], rows[:, 4], rows[:, 5])


def _yolox(detector: Detector, outputs: Outputs) -> Boxes | None:
    rows = _yolo_rows(detector, outputs, 5, turn=False)
    for cells in (_cells(detector.size, strides) for strides in _STRIDES):
        if rows is not None and len(rows) == len(cells):
            centres = (rows[:, :2] + cells[:, :2]) * cells[:, 2:]
            corners = _corners(centres, np.exp(rows[:, 2:4]) * cells[:, 2:])
            return Boxes(corners, rows[:, 4:5] * rows[:, 5:])
    return None


def _boxes_and_scores(detector: Detector, outputs: Outputs) -> tuple[np.ndarray, np.ndarray] | None:
    """Four classes have the shape of boxes, so the outputs' names count too."""
    named = zip(detector.model.outputs, outputs, strict=True)
    by_name = sorted(named, key=lambda pair: "box" not in pair[0].name.lower())
    has_names = "box" in by_name[0][0].name.lower()
    tables = _tables([output for _, output in by_name])
    fours = [table for table in tables if table.shape[1] == 4]
    if not fours:
        return None
    boxes = fours[-1 if detector.options.head == "detr" and not has_names else 0]
    scores = [table for table in tables if table is not boxes and len(table) == len(boxes)]
    return (boxes, scores[0]) if scores else None


def _detr(detector: Detector, outputs: Outputs) -> Boxes | None:
    from scipy.special import expit, softmax

    if not (pair := _boxes_and_scores(detector, outputs)):
        return None
    boxes, logits = pair
    # With a softmax, the last class stands for no object.
    is_softmax = detector.options.activation == "softmax"
    scores = softmax(logits, axis=1)[:, :-1] if is_softmax else expit(logits)
    return Boxes(_corners(boxes[:, :2], boxes[:, 2:]), scores) if scores.shape[1] else None


def _decoded(detector: Detector, outputs: Outputs) -> Boxes | None:
    if len(outputs) == 1:
        return _yolov10(detector, outputs)
    if len(outputs) == 2:
        pair = _boxes_and_scores(detector, outputs)
        return Boxes(*pair) if pair else None
    corners = max(outputs, key=lambda output: (output.shape[-1:] == (4,), output.size, output.ndim))
    columns = [
        (output.dtype.kind != "f", "score" not in tensor.name.lower(), output.ravel())
        for tensor, output in zip(detector.model.outputs, outputs, strict=True)
        if output is not corners and output.size * 4 == corners.size
    ]
    if corners.shape[-1:] != (4,) or len(columns) < 2:
        return None
    ordered = [values for *_, values in sorted(columns, key=lambda column: column[:2])]
    return Boxes(corners.reshape(-1, 4).astype(np.float32), ordered[0], ordered[-1])


def _custom(detector: Detector, outputs: Outputs) -> Boxes:
    head, target = detector.custom_head, detector.options.head["_target_"]
    try:
        corners, scores, *classes = map(np.asarray, head(list(outputs), *detector.size))
        count = len(corners := corners.reshape(-1, 4).astype(np.float32))
        if classes:
            return Boxes(corners, scores.reshape(count), classes[0].reshape(count))
        return Boxes(corners, scores.reshape(count, scores.shape[-1]))
    except Exception as error:
        raise BitsweepError(
            f"{target} failed: {type(error).__name__}: {error}. A head is called with the outputs, "
            "the input's width and its height. It returns corners [N, 4] and scores [N, classes], "
            "or corners, scores [N] and classes [N]."
        ) from error


class _Head(NamedTuple):
    """`iou`, `multi_label` and whether it `clips` to the image are as its family is scored."""

    read: Callable[[Detector, Outputs], Boxes | None]
    iou: float
    multi_label: bool
    reads: str
    clips: bool = False


_HEADS = {
    "yolov5": _Head(_yolov5, 0.6, True, "[1, boxes, 5 + classes]", clips=True),
    "yolov8": _Head(_yolov8, 0.7, True, "[1, 4 + classes, boxes]", clips=True),
    "yolov10": _Head(_yolov10, 1, False, "[1, boxes, 6]: corners, score and class", clips=True),
    "yolox": _Head(_yolox, 0.65, False, "[1, cells, 5 + classes] on grids of stride 8, 16 and 32"),
    "detr": _Head(_detr, 1, False, "logits [1, queries, classes + 1] and boxes [1, queries, 4]"),
    "boxes": _Head(
        _decoded, 0.65, True, "[N, 6]; or [N, 4] and [N, classes]; or [N, 4], [N] and [N]"
    ),
}
