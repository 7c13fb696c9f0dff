"""A segmenter's mIoU, for every form of masks and of outputs."""

import numpy as np
import pytest
import torch
from PIL import Image

from bitsweep.support.errors import BitsweepError
from helpers.painted import LETTERBOX, SCENES, Scene, mask_of, scored, write_images, write_masks

TASK = {"name": "segmentation"}
FITTING = (SCENES[3], Scene("other", (96, 64), ((2, 4, 4, 40, 60), (0, 50, 10, 90, 30))), SCENES[4])
"""No resizing blurs their edges."""


def segmenter(order=(0, 1, 2), form=lambda scores: scores):
    def model(pixels):
        background = np.full_like(pixels[:, :1], 0.5)
        return [form(np.concatenate([background, pixels[:, list(order)]], axis=1))]

    return model


def as_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


MASKS = {
    "grey": Image.fromarray,
    "palette": as_palette,
    "16 bits": lambda mask: Image.fromarray(mask.astype(np.uint16)),
    "three equal channels": lambda mask: Image.fromarray(mask).convert("RGB"),
}
OUTPUTS = {
    "scores": lambda scores: scores,
    "channels last": lambda scores: scores.transpose(0, 2, 3, 1),
    "numbers": lambda scores: scores.argmax(axis=1),
}


@pytest.mark.parametrize(
    ("mask", "output"), [*((m, "scores") for m in MASKS), *(("grey", o) for o in [*OUTPUTS][1:])]
)
def test_a_right_model_scores_100_and_one_with_two_classes_swapped_half(tmp_path, mask, output):
    data, right = write_masks(tmp_path, FITTING, MASKS[mask]), segmenter(form=OUTPUTS[output])
    result = scored(right, TASK, data)
    assert (result.metric, result.score, result.judged_by) == ("miou", 100, ("miou",))
    swapped = scored(segmenter((1, 0, 2), OUTPUTS[output]), TASK, data, floats=right)
    assert (swapped.score, swapped.score_change) == (50, -50)
    assert swapped.score_change_low <= -50 <= swapped.score_change_high


@pytest.mark.parametrize("position", ["corner", "center"])
def test_masks_are_mapped_back_from_a_letterbox(tmp_path, position):
    how = LETTERBOX | {"pad_position": position}
    assert scored(segmenter(), TASK, write_masks(tmp_path), how).score > 99.5


@pytest.mark.parametrize("seed", range(3))
def test_random_scores_against_torch_and_a_confusion_matrix(tmp_path, seed):
    rng, answers = np.random.default_rng(seed), []
    weights = rng.normal(size=(1, 5, 8, 12)).astype(np.float32)

    def model(pixels):
        answers.append(weights + np.sin(weights * pixels.sum()))
        return answers[-1:]

    masks = {s.name: rng.choice([0, 1, 2, 3, 255], s.size[::-1]).astype(np.uint8) for s in SCENES}
    data = write_masks(tmp_path)
    for name, mask in masks.items():
        Image.fromarray(mask).save(data / f"masks/{name}.png")
    result = scored(model, TASK, data, LETTERBOX | {"crop_mode": "squash", "crop": 1})

    confusion = np.zeros((256, 5))
    for name, scores in zip(sorted(masks), answers[-2 * len(masks) :: 2], strict=True):
        large = torch.nn.functional.interpolate(
            torch.from_numpy(scores), masks[name].shape, mode="bilinear"
        )
        np.add.at(confusion, (masks[name], large[0].argmax(0).numpy()), 1)
    both = confusion[:5].diagonal()
    either = confusion[:5].sum(0) + confusion[:5].sum(1) - both
    assert result.score == pytest.approx(100 * np.mean(both / either), abs=1e-3)


def test_black_and_white_masks_for_one_score_a_pixel(tmp_path):
    data = write_masks(tmp_path, FITTING, lambda mask: Image.fromarray(255 * np.uint8(mask > 0)))
    result = scored(lambda pixels: [pixels.max(axis=1, keepdims=True)], TASK, data)
    assert result.score == 100
    assert "the masks are black and white, so white is read as class 1" in result.notes
    assert scored(lambda pixels: [1 - pixels.max(axis=1, keepdims=True)], TASK, data).score == 0


def test_a_class_that_the_model_lacks_is_left_out_and_masks_may_count_from_one(tmp_path):
    result = scored(segmenter((0, 1)), TASK, write_masks(tmp_path, FITTING))
    assert result.score == 100 and "none of the model's 3 classes" in " ".join(result.notes)
    assert scored(lambda pixels: [pixels], TASK | {"first_class": 1}, tmp_path).score == 100


def test_without_masks_the_float_models_stand_for_them(tmp_path):
    data = write_images(tmp_path, FITTING)
    result = scored(segmenter((1, 0, 2)), TASK, data, floats=segmenter())
    assert result.get("mask_agreement") == 50
    assert result.judged_by == ("estimated_miou",) and result.score_change < -10


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (as_palette(mask_of(FITTING[0])).convert("RGB"), "fitting.png holds colours"),
        (Image.new("L", (64, 64)), "fitting.png is 64 x 64, but its image 96 x 64"),
    ],
)
def test_a_mask_that_cannot_be_used_is_named(tmp_path, mask, message):
    mask.save(write_masks(tmp_path, FITTING) / "masks/fitting.png")
    with pytest.raises(BitsweepError, match=message):
        scored(segmenter(), TASK, tmp_path)
