"""Images whose label files and masks lie in folders that mirror theirs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitsweep.data.annotated.annotated_set import AnnotatedSet, Truth
from bitsweep.data.annotated.label_files import read_label_file
from bitsweep.data.class_names import NAME_LISTS, nearest_class_names
from bitsweep.data.images.image_set import Entry, left_out
from bitsweep.data.images.listing import IMAGES, list_files
from bitsweep.data.images.split_names import OTHER_SPLIT, VALIDATION

IMAGE_FOLDERS = ("images", "jpegimages", "img_dir", "imgs")
_LABEL_FOLDERS = ("labels", "Labels")
_MASK_FOLDERS = ("masks", "Masks", "annotations", "ann_dir", "SegmentationClass", "labels")


@dataclass(frozen=True)
class FolderSet(AnnotatedSet):
    has_keypoints: bool = False

    def has_boxes(self, entries: Iterable[Entry]) -> bool:
        return any(map(_label_file, entries))

    def boxes(self, entry: Entry, size: tuple[int, int]) -> Truth:
        return read_label_file(_label_file(entry), size, self.has_keypoints)

    def stray_boxes(self, entries: Iterable[Entry]) -> tuple[str, ...]:
        stray = []
        for folder, entry in {Path(entry.path).parent: entry for entry in entries}.items():
            stems = {path.stem for path in folder.glob("*") if path.suffix.lower() in IMAGES}
            for mirror in {Path(stem).parent for stem in _mirrored(entry, _LABEL_FOLDERS)}:
                files = (path for path in mirror.glob("[!.]*.[tT][xX][tT]") if path.stat().st_size)
                stray += [f.name for f in files if f.stem not in stems and f.name not in NAME_LISTS]
        return left_out(sorted(stray), "label files have no image and are left out")

    def mask_file(self, entry: Entry) -> Path | None:
        return _first_file(_mirrored(entry, _MASK_FOLDERS), (".png", ".PNG"))

    def label_files(self) -> Iterator[Path]:
        for entry in (*self.entries, *self.training):
            yield from filter(None, (_label_file(entry), self.mask_file(entry)))


def find_folders(root: Path) -> FolderSet | None:
    """`root` is a data set's folder, or that of its images. Nothing need describe it."""
    scored, training = _splits(root)
    if not (folder := _images_inside(scored)) and not _is_among_images(scored):
        return _beside_their_labels(root)
    if folder and scored == root:
        scored, training = _splits(folder)
    else:
        scored, training = folder or scored, training and (_images_inside(training) or training)
    data = FolderSet(
        root.name,
        images_in(scored),
        training=images_in(training) if training else (),
        categories=listed_names(scored, highest=[root, *root.parents[:2]][-1]),
    )
    return data if any(data.label_files()) else None


def images_in(folder: Path) -> tuple[Entry, ...]:
    return tuple(list_files(folder, only_validation=False).images)


def _beside_their_labels(root: Path) -> FolderSet | None:
    """Text beside an image may as well be its caption, so the list of classes must be there."""
    names = listed_names(root, highest=root)
    data = FolderSet(root.name, images_in(root), categories=names) if names else None
    return data if data and data.has_boxes(data.entries) else None


def _splits(folder: Path) -> tuple[Path, Path | None]:
    inside = sorted(child for child in folder.iterdir() if child.is_dir())
    scored = [child for child in inside if VALIDATION.match(child.name)]
    training = [e for e in inside if OTHER_SPLIT.match(e.name) and "train" in e.name.lower()]
    return (scored[0], next(iter(training), None)) if len(scored) == 1 else (folder, None)


def _images_inside(folder: Path) -> Path | None:
    inside = (child for child in sorted(folder.iterdir()) if child.name.lower() in IMAGE_FOLDERS)
    return next(filter(Path.is_dir, inside), None)


def _is_among_images(folder: Path) -> bool:
    return any(part.lower() in IMAGE_FOLDERS for part in folder.parts[-2:])


def listed_names(images: Path, highest: Path) -> dict[int, str]:
    """From the list nearest to a folder of images or to its labels, up to the folder `highest`."""
    folders = []
    for folder in (images, *images.parents):
        if not folder.is_relative_to(highest):
            break
        inside = Entry(str(folder / "image"))
        mirrors = _mirrored(inside, (*_LABEL_FOLDERS, *_MASK_FOLDERS))
        folders += [*(Path(stem).parent for stem in mirrors), folder]
    return dict(enumerate(nearest_class_names(folders)))


def _label_file(entry: Entry) -> Path | None:
    beside = os.path.splitext(entry.path)[0]
    return _first_file([*_mirrored(entry, _LABEL_FOLDERS), beside], (".txt", ".TXT"))


def _mirrored(entry: Entry, folders: Sequence[str]) -> list[str]:
    """Its path without the suffix, with each of these in place of the last folder of images."""
    parts = os.path.splitext(entry.path)[0].split("/")
    places = [at for at, part in enumerate(parts[:-1]) if part.lower() in IMAGE_FOLDERS][-1:]
    return ["/".join([*parts[:at], name, *parts[at + 1 :]]) for at in places for name in folders]


def _first_file(stems: Sequence[str], suffixes: Sequence[str]) -> Path | None:
    paths = (stem + suffix for stem in stems for suffix in suffixes)
    return next((Path(path) for path in paths if os.path.isfile(path)), None)
