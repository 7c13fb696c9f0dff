"""Tells the form of annotated images. A new form is one more reader in the list."""

from pathlib import Path

from bitsweep.data.annotated.annotated_set import AnnotatedSet
from bitsweep.data.annotated.coco_json import find_coco, read_coco
from bitsweep.data.annotated.data_yaml import SUFFIXES, find_data_yaml, read_data_yaml
from bitsweep.data.annotated.folders import find_folders
from bitsweep.support.errors import BitsweepError


def is_description(path: str) -> bool:
    """Whether it names a file that tells where the images are."""
    return Path(path).suffix.lower() in (".json", *SUFFIXES) and not Path(path).is_dir()


def read_annotated(path: str, wants_masks: bool = False) -> AnnotatedSet | None:
    """None if it is only images, or something else."""
    root = Path(path)
    if is_description(path):
        if not root.is_file():
            raise BitsweepError(f"{path} does not exist.")
        return read_data_yaml(root) if root.suffix.lower() in SUFFIXES else read_coco(root)
    if not root.is_dir():
        return None
    readers = (find_folders, find_coco) if wants_masks else (find_coco, find_folders)
    return next(filter(None, (read(root) for read in (find_data_yaml, *readers))), None)
