from pathlib import Path

import pytest

from bitsweep.data.images.readers import read_dataset
from bitsweep.data.images.user_labels import read_user_labels
from bitsweep.support.errors import BitsweepError
from helpers.data import write_image, write_listed


def labels_of(folder):
    return {Path(entry.path).name: entry.label for entry in read_dataset(str(folder)).entries}


@pytest.mark.parametrize(
    "text",
    [
        b"image0.JPEG 7\r\nimage1.JPEG 970\r\n",
        b"\xef\xbb\xbfimage0.JPEG\t7\n\n\nimage1.JPEG\t970",
        "image0.JPEG 7\r\nimage1.JPEG 970\r\n".encode("utf-16"),
        b"file,label\nimage0.JPEG,7\nimage1.JPEG, 970,\n,,\n",
        b'"image1.JPEG";"970"\n"image0.JPEG";"7"\n',
        b"# comment\nval/IMAGE0.jpeg   007\nval\\image1.jpg 970.0\nimage0.JPEG 7\n",
        b"image0 7\nimage1 970\n",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (write_listed(tmp_path, [0, 0]) / "val.txt").write_bytes(text)
    assert labels_of(tmp_path) == {"image0.JPEG": 7, "image1.JPEG": 970}


@pytest.mark.parametrize(
    "text",
    [
        "a 7\nb 2 970\n",
        '"a.jpg" "7"\n"b 2.jpg" "970"\n',
        "file label\na.jpg   7\nb 2.jpg 970\nTotal 2\n",
        ",file,label\n1,gone,3\n2,a.jpg,7\n3,b 2.jpg,970\n",
    ],
)
def test_a_table_means_the_same_for_imagenets_classes_and_for_others(tmp_path, text):
    for name in ("a.jpg", "b 2.jpg", "1.jpg"):
        write_image(tmp_path / name)
    (tmp_path / "val.txt").write_text(text)
    found = read_user_labels(str(tmp_path), is_scored=True)
    pairs = zip(found.images.entries, found.labels, strict=True)
    others = {entry.base_name: int(label) for entry, label in pairs}
    assert labels_of(tmp_path) == others == {"a.jpg": 7, "b 2.jpg": 970}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image0.JPEG 1000", "line 1.*from 0 to 999"),
        ("image0.JPEG -1", "line 1.*from 0 to 999"),
        ("image0.JPEG 1\nimage1.JPEG", "line 2: expected a file name and a class index"),
        ("image0.JPEG n01440764", "line 1: expected"),
        ("image0.JPEG 260 3", "line 1: expected"),
        ("image0.JPEG,260,3", "line 1: expected"),
        ("image0.JPEG 1.5", "line 1: expected"),
        ("ILSVRC2012_val_00000001.JPEG 490", "must be 65.*devkit"),
        ("image0.JPEG 1\nimage0.JPEG 2", "two labels"),
        ("other.JPEG 1", "No image that"),
        ("", "No image that"),
    ],
)
def test_wrong_lists_are_refused(tmp_path, text, message):
    (write_listed(tmp_path, [0, 0]) / "val.txt").write_text(text)
    with pytest.raises(BitsweepError, match=message):
        read_dataset(str(tmp_path))


def test_missing_and_unlabelled_images_are_counted(tmp_path):
    write_listed(tmp_path, [1, 2, 3])
    (tmp_path / "image1.JPEG").unlink()
    write_image(tmp_path / "stray.png")
    images = read_dataset(str(tmp_path))
    assert [entry.label for entry in images.entries] == [1, 3]
    assert [(note[0], note.split()[-1]) for note in images.notes] == [
        ("1", "image1.JPEG"),
        ("1", "stray.png"),
    ]


@pytest.mark.parametrize("inner", ["", "val"])
def test_a_subset_of_wnid_folders_keeps_imagenets_numbering(tmp_path, inner):
    write_image(tmp_path / inner / "n03888257" / "b.jpeg")
    write_image(tmp_path / inner / "n01440764" / "a.JPEG")
    write_image(tmp_path / inner / "n01440764" / "._a.JPEG")
    assert labels_of(tmp_path) == {"a.JPEG": 0, "b.jpeg": 701}


def test_folders_numbered_from_one_are_refused(tmp_path):
    for name in ("1", "1000"):
        write_image(tmp_path / name / "a.png")
    with pytest.raises(BitsweepError, match="1000 is not a class index"):
        read_dataset(str(tmp_path))


def test_folders_that_are_no_data_set(tmp_path):
    with pytest.raises(BitsweepError, match="does not exist"):
        read_dataset(str(tmp_path / "absent"))
    with pytest.raises(BitsweepError, match="holds no images"):
        read_dataset(str(tmp_path))
    write_image(tmp_path / "a.png")
    assert "have no labels" in read_dataset(str(tmp_path)).notes[0]
    write_image(tmp_path / "n99999999" / "a.png")
    with pytest.raises(BitsweepError, match="n99999999 is not an ImageNet-1k class"):
        read_dataset(str(tmp_path))


def test_the_bundled_sample_needs_no_download_and_has_no_labels():
    sample = read_dataset(None)
    assert all(Path(entry.path).is_file() and entry.label is None for entry in sample.entries)
    assert "IMAGENET_DIR" in sample.notes[0]
