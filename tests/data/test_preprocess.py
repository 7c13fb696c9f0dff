import numpy as np
import pytest
import timm
from PIL import Image

from bitsweep.data.images.decoding import load_input
from bitsweep.data.images.image_set import Entry
from bitsweep.results.model import TensorInfo
from bitsweep.results.preprocessing import Preprocessing
from bitsweep.support.errors import BitsweepError
from helpers.data import export, inputs_for, write_image, write_listed
from helpers.graphs import Builder, residual_network


@pytest.mark.parametrize("seed", range(24))
def test_images_become_what_timm_makes_of_them(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (*rng.integers(9, 120, 2), 3), np.uint8)
    mode, kind = [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("RGB", "PNG")][seed % 4]
    path = tmp_path / "image.JPEG"
    Image.fromarray(pixels).convert(mode).save(path, format=kind)
    size = (33, 33) if seed % 3 else (24, 41)
    settings = Preprocessing(
        crop=rng.choice([0.875, 0.95, 1.0]),
        crop_mode=str(rng.choice(["center", "squash"])),
        interpolation=str(rng.choice(["bilinear", "bicubic"])),
    )
    theirs = timm.data.create_transform(
        (3, *size),
        crop_pct=settings.crop,
        crop_mode=settings.crop_mode,
        interpolation=settings.interpolation,
    )
    expected = theirs(Image.open(path).convert("RGB")).numpy()[None]
    np.testing.assert_allclose(
        load_input(Entry(str(path)), image_input(3, *size), settings), expected, atol=1e-6
    )


def test_an_unreadable_image_is_named(tmp_path):
    (tmp_path / "broken.JPEG").write_text("not an image")
    with pytest.raises(BitsweepError, match=r"broken\.JPEG is not a readable image"):
        load_input(Entry(str(tmp_path / "broken.JPEG")), image_input(3, 8, 8), Preprocessing())


def test_the_calibration_pool_is_never_scored_whatever_the_counts(tmp_path):
    folder = write_listed(tmp_path / "images", range(40))
    _, info = export(residual_network(), tmp_path)

    def names(split, count):
        return inputs_for(info, split, folder, count=count, pooled=True).names

    pool, scored = names("calibration", 1000), names("evaluation", None)
    assert (len(pool), len(scored), len({*pool, *scored})) == (4, 36, 40)
    assert names("calibration", 2) == pool[:2] and {*names("evaluation", 5)} < {
        *names("evaluation", 6)
    } < {*scored}
    assert len(inputs_for(info, "evaluation", folder)) == 40


def test_overrides_replace_only_what_they_name(tmp_path):
    _, info = export(residual_network(), tmp_path)
    assert "crop 0.875, pixel_range 1, mean [0.485" in inputs_for(info).notes[-1]
    inputs = inputs_for(info, overrides={"mean": [0, 0, 0]})
    assert inputs.preprocessing == Preprocessing(mean=(0, 0, 0)) and "mean" not in inputs.notes[-1]


@pytest.mark.parametrize("classes", [10, 1000])
def test_only_an_imagenet_classifier_is_told_how_to_get_top1(tmp_path, classes):
    _, info = export(residual_network(classes=classes), tmp_path)
    first_note = inputs_for(info).notes[0]
    assert first_note.startswith("no top-1")
    assert ("IMAGENET_DIR" in first_note) == (classes == 1000)


def test_a_model_that_takes_no_images_gets_seeded_inputs_and_says_so(tmp_path):
    g = Builder()
    _, info = export(g.model(g("Relu", g.input(["N", 7]))), tmp_path)
    scored, calibrating = inputs_for(info, count=5), inputs_for(info, "calibration", count=5)
    assert not set(scored.samples.items) & set(calibrating.samples.items)
    assert "random numbers" in scored.notes[0]
    assert [(arrays[0].shape, count) for arrays, count in scored.batches(3)] == [
        ((3, 7), 3),
        ((3, 7), 2),
    ]


def image_input(*shape, dtype="float32"):
    return TensorInfo(name="x", dtype=dtype, shape=(1, *shape))


@pytest.mark.parametrize(
    ("tensor", "settings", "expected"),
    [
        (image_input(16, 16, 3, dtype="uint8"), {}, [250, 100, 50]),
        (
            image_input(16, 16, 3),
            {"channel_order": "BGR", "pixel_range": 255, "mean": [1, 2, 3], "std": [1] * 3},
            [49, 98, 247],
        ),
        (
            image_input(3, 16, 16, dtype="float16"),
            {"mean": [0] * 3, "std": [0.5] * 3},
            [500 / 255, 200 / 255, 100 / 255],
        ),
        (image_input(1, 16, 16), {"mean": [0] * 3, "std": [1] * 3}, [139 / 255]),
    ],
)
def test_layouts_orders_and_ranges(tmp_path, tensor, settings, expected):
    path = write_image(tmp_path / "a.png", colour=(250, 100, 50))
    array = load_input(Entry(str(path)), tensor, Preprocessing(**settings))
    assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
    np.testing.assert_allclose(
        array[0, 5, 5] if tensor.shape[3] == 3 else array[0, :, 5, 5], expected, 1e-3
    )
