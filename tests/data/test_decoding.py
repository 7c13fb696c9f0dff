"""Images are read as a viewer shows them, and what cannot be read is counted and named."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from bitsweep.data.images.decoding import load_input
from bitsweep.data.images.image_set import Entry
from bitsweep.results.model import TensorInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.data import describe, inputs_for, write_image

RAMP = np.arange(256).reshape(16, 16)
WHOLE = Preprocessing(crop=1, crop_mode="squash", interpolation="nearest")


def pixels(path, size=(16, 16), how=WHOLE):
    tensor = TensorInfo(name="x", dtype="uint8", shape=(1, 3, *size))
    return load_input(Entry(str(path)), tensor, how)[0].transpose(1, 2, 0)


def notes_on(folder):
    return "; ".join(inputs_for(describe(folder.parent), path=folder).notes)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", (RAMP * 257).astype(np.uint16)),
        ("a.pgm", (RAMP * 257).astype(np.uint16)),
        ("a.tif", (RAMP * 257).astype(np.uint16)),
        ("a.tif", (RAMP * 257).astype(">u2")),
        ("a.tif", (RAMP * 257).astype(np.int32)),
        ("a.tif", (RAMP / 255).astype(np.float32)),
        ("a.tif", (RAMP * 257).astype(np.float32)),
    ],
)
def test_deep_grey_images_keep_their_shades(tmp_path, name, values):
    Image.fromarray(values[:8]).save(tmp_path / name)
    np.testing.assert_array_equal(pixels(tmp_path / name, (8, 16)), np.dstack([RAMP[:8]] * 3))


@pytest.mark.parametrize(
    "values", [(RAMP * 16).astype(np.uint16), (RAMP * 8 - 1000).astype(np.float32)]
)
def test_a_scan_in_no_usual_range_is_stretched_with_a_note(tmp_path, values):
    (folder := tmp_path / "scans").mkdir()
    Image.fromarray(values).save(folder / "a.tif")
    np.testing.assert_array_equal(pixels(folder / "a.tif")[..., 0], RAMP)
    assert "1 images fill no usual range" in notes_on(folder)


def test_transparent_parts_are_white(tmp_path):
    drawing = np.zeros((16, 16, 4), np.uint8)
    drawing[:8, :, 3] = 255
    Image.fromarray(drawing).save(tmp_path / "a.png")
    assert pixels(tmp_path / "a.png")[:, 0, 0].tolist() == [0] * 8 + [255] * 8


def save_turned(path, orientation, turns):
    """Returns the upright picture, whose four quarters differ."""
    upright = np.kron([[0, 80], [160, 240]], np.ones((16, 32))).astype(np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.rot90(upright, turns)).convert("RGB")
    stored.save(path, exif=exif.tobytes(), quality=95)
    return upright


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic"])
@pytest.mark.parametrize(("orientation", "turns"), [(6, 1), (3, 2), (8, 3)])
def test_a_photo_is_upright(tmp_path, suffix, orientation, turns):
    pillow_heif.register_heif_opener()
    upright = save_turned(path := tmp_path / f"a.{suffix}", orientation, turns)
    np.testing.assert_allclose(pixels(path, upright.shape)[..., 0], upright, atol=12)


@pytest.mark.parametrize("name", ["ILSVRC2012_val_00000007.JPEG", "n01440764_10026.JPEG"])
def test_imagenets_images_stay_as_they_are_stored(tmp_path, name):
    stored = np.rot90(save_turned(tmp_path / name, 6, 1))
    np.testing.assert_allclose(pixels(tmp_path / name, stored.shape)[..., 0], stored, atol=12)


@pytest.mark.parametrize("suffix", ["HEIC", "jfif", "gif", "avif", "ppm", "jp2", "tga"])
def test_every_usual_format_is_read(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    write_image(tmp_path / "photos/a.png")
    Image.new("RGB", (32, 32), (200, 90, 30)).save(path := tmp_path / f"photos/b.{suffix}")
    assert str(path) in inputs_for(describe(tmp_path), path=path.parent).names
    np.testing.assert_allclose(pixels(path)[8, 8], (200, 90, 30), atol=4)


def test_damaged_images_give_way_to_others_and_are_named(tmp_path):
    for index in range(5):
        write_image(tmp_path / f"photos/{index}.png", index)
    whole = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(whole, "JPEG")
    (tmp_path / "photos/cut.jpg").write_bytes(whole.getvalue()[:1000])
    (tmp_path / "photos/empty.jpg").touch()
    (tmp_path / "photos/raw.CR3").touch()
    for count, expected in ((None, 5), (5, 5), (3, 3)):
        inputs = inputs_for(describe(tmp_path), path=tmp_path / "photos", count=count)
        assert sum(rows for _, rows in inputs.batches()) == expected
    notes = notes_on(tmp_path / "photos")
    assert "2 images cannot be read" in notes
    assert "1 files are no images of a known kind and are left out, such as raw.CR3" in notes


def test_a_folder_of_only_damaged_images_is_refused(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    (folder / "a.jpg").write_text("<html>")
    with pytest.raises(BitsweepError, match=r"No image is left.*a\.jpg \(unknown format\)"):
        notes_on(folder)


def test_blank_images_are_pointed_out(tmp_path):
    write_image(tmp_path / "photos/a.png")
    write_image(tmp_path / "photos/b.png", colour="white")
    assert "1 images are one flat colour" in notes_on(tmp_path / "photos")


@pytest.mark.parametrize("is_tall", [False, True])
def test_of_a_thin_image_only_the_kept_part_is_resized(tmp_path, monkeypatch, is_tall):
    row = np.random.default_rng(0).integers(0, 256, (1, 12000, 3), np.uint8)
    image = Image.fromarray(row.transpose(1, 0, 2) if is_tall else row)
    image.save(tmp_path / "a.png")
    start = 12000 * 16 // 2 - 7
    size, corner = ((16, 192000), (1, start)) if is_tall else ((192000, 16), (start, 1))
    expected = image.resize(size, Image.Resampling.BILINEAR).crop((*corner, *np.add(corner, 14)))
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(
        Image.Image, "resize", lambda self, to, *rest: sizes.append(to) or resize(self, to, *rest)
    )
    got = pixels(tmp_path / "a.png", (14, 14), Preprocessing())
    np.testing.assert_allclose(got, expected, atol=1)
    assert sizes == [(14, 14)]


def test_a_phones_largest_photo_is_read(tmp_path):
    photo = Image.new("L", (16320, 12240), 40)
    photo.paste(200, (0, 0, 8160, 12240))
    photo.save(tmp_path / "a.jpg")
    np.testing.assert_allclose(pixels(tmp_path / "a.jpg")[8, :, 0], [200] * 8 + [40] * 8, atol=1)


@pytest.mark.parametrize("size", [(100_000, 100_000), (20_000, 20_000), (100_001, 1)])
def test_an_image_past_the_limit_is_refused_by_its_header(tmp_path, monkeypatch, size):
    monkeypatch.chdir(tmp_path)
    data = (path := write_image(tmp_path / "photos/a.png")).read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(ConfigError, match=r"a\.png has .* The limit is 250 megapixels"):
        resolve_sweep(["dataset.path=photos"])
