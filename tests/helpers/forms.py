"""Writes labelled validation images in each form of ImageNet. Each returns the path to name."""

import io
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import scipy.io

from bitsweep.data.images.classes import class_indices

WNIDS = list(class_indices())


def unpacked(folder, members):
    for name, data in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def archived(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return path
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def named(images, pattern):
    """Last first, so that no reader can rely on the order."""
    return {
        pattern.format(stem=path.stem, label=label, wnid=WNIDS[label]): path.read_bytes()
        for path, label in reversed(images)
    }


def listed(images):
    return {"val.txt": "".join(f"{path.name} {label}\n" for path, label in images).encode()}


def kaggle(images):
    lines = [
        f"{path.stem},{WNIDS[label]} 1 2 3 4 {WNIDS[label]} 5 6 7 8 \n" for path, label in images
    ]
    return {
        **named(images, "ILSVRC/Data/CLS-LOC/val/{stem}.JPEG"),
        **named(images[:1], "ILSVRC/Data/CLS-LOC/train/{wnid}/{wnid}_1.JPEG"),
        "ILSVRC/ImageSets/CLS-LOC/val.txt": b"ILSVRC2012_val_00000001 1\n",
        "LOC_val_solution.csv": "".join(
            ["ImageId,PredictionString\n", *sorted(lines, key=lambda s: s[::-1])]
        ).encode(),
    }


def write_original(folder, images):
    """The devkit's ids are in an order of their own."""
    order = np.random.default_rng(0).permutation(1000).tolist()
    fields = [
        (name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")
    ]
    synsets = [(i + 1, WNIDS[label], "w", "g", 0) for i, label in enumerate(order)] + [
        (1001, "n00001740", "w", "g", 2)
    ]
    scipy.io.savemat(meta := io.BytesIO(), {"synsets": np.array(synsets, fields)})
    labels = {int(path.stem[-8:]): label for path, label in images}
    known = {1: 65, 2: 970, 3: 230} | labels
    truth = "".join(f"{order.index(known.get(n, 0)) + 1}\n" for n in range(1, max(labels) + 1))
    data = "ILSVRC2012_devkit_t12/data/"
    devkit = {
        data + "meta.mat": meta.getvalue(),
        data + "ILSVRC2012_validation_ground_truth.txt": truth.encode(),
    }
    archived(folder / "ILSVRC2012_devkit_t12.tar.gz", devkit, "w:gz")
    return archived(folder / "ILSVRC2012_img_val.tar", named(images, "{stem}.JPEG"))


def write_parquet(folder, images):
    (folder / "data").mkdir(parents=True)
    parts = [part for part in (images[:7], images[7:]) if part]
    for index, part in enumerate(parts):
        rows = [
            {"image": {"bytes": path.read_bytes(), "path": path.name}, "label": label}
            for path, label in part
        ]
        path = folder / f"data/validation-{index:05}-of-{len(parts):05}.parquet"
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(rows), path, row_group_size=4 + len(part) // 20
        )
    (folder / "data/train-00000-of-00001.parquet").write_text("never read")
    return folder


def write_shards(folder, images):
    for index, part in enumerate((images[:2], images[2:])):
        members = {}
        for path, label in part:
            members |= {
                f"{path.stem}.cls": str(label).encode(),
                f"{path.stem}.jpg": path.read_bytes(),
            }
        archived(folder / f"imagenet1k-validation-{index:02}.tar", members)
    return folder


FORMS = {
    "flat list": lambda f, images: unpacked(f, named(images, "{stem}.JPEG") | listed(images)),
    "list beside": lambda f, images: (
        unpacked(f, named(images, "val/{stem}.jpeg") | listed(images)) / "val"
    ),
    "wnid folders": lambda f, images: unpacked(f, named(images, "val/{wnid}/{stem}.JPEG")),
    "wnid folders, compressed": lambda f, images: archived(
        f / "imagenette2.tgz",
        named(images, "set/val/{wnid}/{stem}.JPEG")
        | named(images[:2], "set/train/{wnid}/t{stem}.JPEG"),
        "w:gz",
    ),
    "numbered, falsely named gz": lambda f, images: archived(
        f / "v2.tar.gz", named(images, "v2-format-val/{label}/{stem}.jpeg")
    ),
    "kaggle": lambda f, images: unpacked(f, kaggle(images)),
    "kaggle's val folder": lambda f, images: (
        unpacked(f, kaggle(images)) / "ILSVRC/Data/CLS-LOC/val"
    ),
    "kaggle zip": lambda f, images: archived(f / "challenge.zip", kaggle(images)),
    "archive and devkit": write_original,
    "folder of archive and devkit": lambda f, images: write_original(f, images).parent,
    "parquet": write_parquet,
    "webdataset": write_shards,
    "wnid at the end": lambda f, images: unpacked(f, named(images, "{stem}_{wnid}.JPEG")),
    "wnid at the start": lambda f, images: unpacked(f, named(images, "{wnid}_{stem}.JPEG")),
}
