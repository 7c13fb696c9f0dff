"""YOLO's data.yaml, which says where the splits are and names the classes."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from bitsweep.data.annotated.folders import IMAGE_FOLDERS, FolderSet, images_in, listed_names
from bitsweep.data.class_names import read_class_names
from bitsweep.data.images.image_set import Entry
from bitsweep.support.errors import BitsweepError
from bitsweep.support.limited_yaml import MOST_BYTES, parse_yaml, read_yaml_text
from bitsweep.support.text import read_typed_text

SUFFIXES = (".yaml", ".yml")
_SCORED = ("val", "valid", "validation", "test")
_NAMES_KEY = re.compile(rb"^\W*names\W*:", re.IGNORECASE | re.MULTILINE)
_UNSET = ("", "null", "~", "None")


def find_data_yaml(root: Path) -> FolderSet | None:
    """`root` holds the file, or is a folder of images under it, which alone are then used."""
    if file := _described_in(root):
        return read_data_yaml(file)
    inner = (child for child in root.iterdir() if child.name.lower() in IMAGE_FOLDERS)
    is_named = any(part.lower() in IMAGE_FOLDERS for part in root.parts[-2:])
    if not (folder := root if is_named else next(inner, None)):
        return None
    if not (file := next(filter(None, map(_described_in, folder.parents[:2])), None)):
        return None
    if folder.name.lower() in IMAGE_FOLDERS and folder.parent == file.parent:
        return read_data_yaml(file)
    # Above a data set that lists its classes, the file may describe another one.
    is_outside = file.parent != folder.parent and folder.name.lower() in IMAGE_FOLDERS
    if is_outside and listed_names(folder, highest=folder.parent):
        return None
    return _described(file, _keys(file), root.name, images_in(folder))


def read_data_yaml(file: Path) -> FolderSet:
    keys = _keys(file)
    if not (split := next((name for name in _SCORED if name in keys), None)):
        raise BitsweepError(
            f"{file} has no key `val`. Set it to the folder of the images to score."
        )
    scored = _split(file, keys, split)
    data = _described(file, keys, file.parent.name, scored)
    try:
        training = _split(file, keys, "train") if "train" in keys else ()
    except BitsweepError:
        return replace(data, notes=(f"the training images of {file.name} are not there",))
    taken = {os.path.realpath(entry.path) for entry in scored}
    return replace(
        data, training=tuple(e for e in training if os.path.realpath(e.path) not in taken)
    )


def _described_in(folder: Path) -> Path | None:
    files = sorted(child for child in folder.glob("[!.]*") if child.suffix.lower() in SUFFIXES)
    found = [file for file in files if file.stem.lower() == "data"]
    found = found or list(filter(_describes_data, files))
    if len(found) > 1:
        raise BitsweepError(f"{folder} has both {found[0].name} and {found[1].name}. Give one.")
    return next(iter(found), None)


def _describes_data(file: Path) -> bool:
    """Any YAML may lie in a folder, but a faulty one that names classes is not passed over."""
    try:
        keys = _keys(file)
    except OSError:
        return False
    except BitsweepError:
        with file.open("rb") as stream:
            if _NAMES_KEY.search(stream.read(MOST_BYTES)):
                raise
        return False
    return "names" in keys and not keys.keys().isdisjoint(_SCORED)


def _keys(file: Path) -> dict[str, Any]:
    """Every value stays text, so that a class called `no` or `007` keeps its name."""
    document = parse_yaml(read_yaml_text(file).expandtabs(2), file, yaml.BaseLoader)
    if not isinstance(document, dict):
        raise BitsweepError(f"{file} is no YOLO data set. It needs the keys `val` and `names`.")
    return {key.lower(): value for key, value in document.items() if value not in _UNSET}


def _described(file: Path, keys: dict[str, Any], name: str, scored: tuple[Entry, ...]) -> FolderSet:
    names = keys.get("names", [])
    try:
        if isinstance(names, str):
            names = list(read_class_names(file.parent / names, f"{file}, `names`"))
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        categories = dict(sorted((int(number), name.strip()) for number, name in pairs))
    except (OSError, ValueError, AttributeError) as error:
        raise BitsweepError(
            f"{file}: `names` must list the classes, or give each number's name ({error})."
        ) from error
    is_pose = "kpt_shape" in keys
    return FolderSet(name, scored, categories=categories, described_in=file, has_keypoints=is_pose)


def _split(file: Path, keys: dict[str, Any], key: str) -> tuple[Entry, ...]:
    """Folders, or text files that list images."""
    entries: list[Entry] = []
    for stated in keys[key] if isinstance(keys[key], list) else [keys[key]]:
        path = _located(file, str(keys.get("path", "")), key, str(stated))
        if path.is_dir():
            inside = path / "images"
            entries += images_in(inside if inside.is_dir() else path)
        else:
            lines = (line.strip().replace("\\", "/") for line in read_typed_text(path).splitlines())
            entries += (Entry(os.path.normpath(path.parent / line)) for line in lines if line)
    if not entries:
        raise BitsweepError(f"{file}: `{key}` has no images.")
    return tuple(dict.fromkeys(entries))


def _located(file: Path, root: str, key: str, stated: str) -> Path:
    """`path` is often that of another computer, and Roboflow's paths begin one folder too high."""
    root, relative = (os.path.expanduser(text.replace("\\", "/")) for text in (root, stated))
    paths = (Path(root, relative), Path(relative), Path(relative.removeprefix("../")))
    for path in (Path(os.path.normpath(file.parent / candidate)) for candidate in paths):
        if path.exists():
            return path
    raise BitsweepError(
        f"{file}: `{key}` is {stated}, which does not exist. Give it relative to the file's folder."
    )
