"""The torch baselines run the model as its library builds it for its weights."""

import numpy as np
import pytest
import torch
import transformers
from torchvision import models

from bitsweep.baselines.torch_file import load_module, save_module
from bitsweep.measure.artifact import Artifact
from bitsweep.models.settings import Model
from bitsweep.support.numerics import relative_error


@pytest.mark.parametrize(
    ("name", "trained_with"),
    [
        ("inception_v3", {"init_weights": False}),
        ("googlenet", {"init_weights": False}),
        ("deeplabv3_mobilenet_v3_large", {"aux_loss": True, "weights_backbone": None}),
    ],
)
def test_torchvision_models_keep_their_weights_settings(tmp_path, monkeypatch, name, trained_with):
    torch.manual_seed(0)
    x, trained = torch.randn(2, 3, 75, 75), models.get_model(name, **trained_with)
    for layer in trained.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    with monkeypatch.context() as downloads:
        downloads.setattr(
            models._api, "load_state_dict_from_url", lambda *_, **__: trained.state_dict()
        )
        with torch.no_grad():
            want = models.get_model(name, weights="DEFAULT").eval()(x)
        save_module(Model(source=f"torchvision:{name}"), tmp_path / "module.pt")
    monkeypatch.delattr(models._api, "load_state_dict_from_url")
    got = Artifact("torch", tmp_path / "module.pt", 2).open(1).run([x.numpy()])
    want = want.values() if isinstance(want, dict) else [want]
    assert relative_error(got, [np.asarray(each) for each in want]) < 1e-4


def test_a_transformer_keeps_its_librarys_attention(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "vit")
    save_module(Model(source=f"hf:{tmp_path / 'vit'}"), tmp_path / "module.pt")
    assert load_module(tmp_path / "module.pt").network.config._attn_implementation == "sdpa"
