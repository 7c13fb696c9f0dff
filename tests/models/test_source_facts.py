"""What a library says of its model: its preprocessing, its revision and whether it classifies."""

import huggingface_hub
import numpy as np
import pytest
import torchvision
import transformers
from PIL import Image

from bitsweep.data.images.decoding import load_input
from bitsweep.data.images.image_set import Entry
from bitsweep.models.settings import Model
from bitsweep.models.sources.create import architecture
from bitsweep.models.sources.source import Loading
from bitsweep.results.model import TensorInfo
from helpers.data import write_image

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def saved(folder, processor=None, head="ViTForImageClassification", **settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, **settings)
    getattr(transformers, head)(config).save_pretrained(folder)
    (processor or transformers.ViTImageProcessor()).save_pretrained(folder)
    return folder


def source_of(name, pretrained=True):
    return architecture(Model(source=name), Loading(pretrained))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Levit", {}),
        ("EfficientNet", {"size": {"height": 96, "width": 96}}),
        ("EfficientNet", {"size": {"height": 96, "width": 96}, "rescale_offset": True}),
        ("PPLCNet", {}),
        ("MobileViT", {"size": {"shortest_edge": 144}, "crop_size": 128}),
        ("MobileViT", {"size": {"shortest_edge": 112}, "crop_size": 128}),
        ("CLIP", {"size": {"shortest_edge": 64}, "crop_size": 64}),
        ("MobileNetV2", {"size": {"shortest_edge": 73}, "crop_size": 64}),
    ],
)
def test_images_become_what_the_models_processor_makes_of_them(tmp_path, kind, settings):
    if not hasattr(transformers, f"{kind}ImageProcessor"):
        pytest.skip(f"this release of transformers has no {kind}")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    source = source_of(f"hf:{saved(tmp_path / 'model', processor)}")
    tensor = TensorInfo(name="x", dtype="float32", shape=source.inputs["input"].shape)
    for size in ((347, 260), (301, 422), (640, 427)):
        path = write_image(tmp_path / "a.png", size=size)
        checks = (np.indices(size[::-1]) // 7).sum(0) % 2 * 100
        Image.fromarray(np.uint8(np.asarray(Image.open(path)) // 2 + checks[..., None])).save(path)
        theirs = processor(Image.open(path), return_tensors="np")["pixel_values"]
        ours = load_input(Entry(str(path)), tensor, source.preprocessing)
        assert ours.shape == theirs.shape
        assert np.abs(ours - theirs).mean() < 0.005 * np.ptp(theirs)
    assert not source.notes


def test_a_processor_that_cannot_be_reproduced_gets_a_note(tmp_path):
    processor = transformers.DonutImageProcessor(size={"height": 128, "width": 96})
    (note,) = source_of(f"hf:{saved(tmp_path, processor)}").notes
    assert note.startswith("DonutImageProcessor") and "preprocessing is not reproduced" in note


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"num_labels": 3}, True),
        ({"num_labels": 1}, False),
        ({"num_labels": 3, "problem_type": "regression"}, False),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, False),
        ({"head": "ViTModel"}, False),
    ],
)
def test_only_a_head_with_one_label_classifies(tmp_path, settings, expected):
    source = source_of(f"hf:{saved(tmp_path, **settings)}")
    assert (source.is_classifier, source.revision) == (expected, None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("timm:test_resnet", True),
        ("timm:vit_xsmall_patch16_clip_224.tinyclip_yfcc15m", False),
        ("torchvision:squeezenet1_1", True),
        ("torchvision:lraspp_mobilenet_v3_large", False),
    ],
)
def test_timm_and_torchvision_say_which_models_classify(name, expected):
    source = source_of(name, pretrained=False)
    assert (source.is_classifier, source.revision) == (expected, None)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Gives the folder of a repository's files in a hub cache that is used offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def folder(repository):
        root = tmp_path / f"models--{repository.replace('/', '--')}"
        for each in ("refs", f"snapshots/{COMMIT}"):
            (root / each).mkdir(parents=True)
        (root / "refs/main").write_text(COMMIT)
        return root / "snapshots" / COMMIT

    return folder


def test_a_hub_models_commit_is_recorded(snapshot):
    from safetensors.torch import save_file

    saved(snapshot("someone/vit"))
    assert source_of("hf:someone/vit").revision == COMMIT
    state = source_of("timm:test_resnet", pretrained=False).module.state_dict()
    save_file(state, snapshot("timm/test_resnet.r160_in1k") / "model.safetensors")
    assert source_of("timm:test_resnet").revision == COMMIT


def test_torchvisions_default_weights_are_recorded_by_their_file(monkeypatch):
    def download(url, **_):
        urls.append(url)
        return torchvision.models.squeezenet1_1().state_dict()

    urls = []
    monkeypatch.setattr(torchvision.models._api, "load_state_dict_from_url", download)
    revision = source_of("torchvision:squeezenet1_1").revision
    assert revision.startswith("squeezenet1_1-") and urls[0].endswith(f"/{revision}")
