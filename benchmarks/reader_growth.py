"""How the time to read labels grows with the number of images.

python benchmarks/reader_growth.py [IMAGES ...]

It reads every image's labels, but no pixels. It fails if a form's CPU time grows 1.5 times as fast
as the number of images.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import print_row

from bitsweep.data.annotated.readers import read_annotated
from bitsweep.data.images.user_labels import read_user_labels

BOXES, STEEPEST = 7, 1.5
"""For each image, about as many boxes as COCO has."""


def write(path: Path, text: str = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_coco(root: Path, count: int) -> None:
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(count)]
    boxes = [{"image_id": n, "category_id": 1, "bbox": [1, 2, 3, 4]} for n in range(count)] * BOXES
    document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]}
    write(root / "annotations/instances_val.json", json.dumps(document))
    for number in range(count):
        write(root / f"val/{number}.jpg")


def write_yolo(root: Path, count: int) -> None:
    write(root / "data.yaml", "val: images/val\nnames: [cat]\n")
    lines = "".join(f"0 0.5 0.5 0.1 0.{box + 1}\n" for box in range(BOXES))
    for number in range(count):
        write(root / f"images/val/{number}.jpg")
        write(root / f"labels/val/{number}.txt", lines)


def write_table(root: Path, count: int) -> None:
    """Every image has the same name, in a folder of its own."""
    rows = "".join(f"video{number}/frame.jpg,{number % 2}\n" for number in range(count))
    write(root / "labels.csv", f"file,label\n{rows}")
    for number in range(count):
        write(root / f"video{number}/frame.jpg")


def read_boxes(root: Path) -> int:
    data = read_annotated(str(root))
    assert data and not data.stray_boxes(data.entries)
    return sum(len(data.boxes(entry, (64, 48)).corners) for entry in data.entries) // BOXES


def read_table(root: Path) -> int:
    found = read_user_labels(str(root), is_scored=True)
    return len(found.labels) if found else 0


FORMS: dict[str, tuple[Callable[[Path, int], None], Callable[[Path], int]]] = {
    "COCO": (write_coco, read_boxes),
    "YOLO": (write_yolo, read_boxes),
    "table": (write_table, read_table),
}


def seconds(form: str, count: int) -> float:
    write_form, read_form = FORMS[form]
    with tempfile.TemporaryDirectory() as folder:
        write_form(root := Path(folder, "data"), count)
        started = time.process_time()
        assert read_form(root) == count
        return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=int, default=[2000, 20000])
    counts = sorted(parser.parse_args().images)
    print_row("form", "images", "seconds", f"times the seconds of {counts[0]}")
    print_row(*["---"] * 4)
    too_steep = []
    for form in FORMS:
        times = {count: seconds(form, count) for count in counts}
        for count, spent in times.items():
            print_row(form, count, spent, ratio := spent / times[counts[0]])
            if ratio > STEEPEST * count / counts[0]:
                too_steep.append(f"{form} at {count} images")
    if too_steep:
        raise SystemExit(f"Reading is too slow for {' and '.join(too_steep)}.")


if __name__ == "__main__":
    main()
