"""Models from torchvision, transformers and users' own modules, and odd ONNX files."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torchvision
import transformers
from PIL import Image

from bitsweep.data.images.decoding import load_input
from bitsweep.data.images.image_set import Entry
from bitsweep.models.settings import Model
from bitsweep.models.sources.create import architecture, create
from bitsweep.models.sources.from_transformers import _image_settings
from bitsweep.models.sources.source import Loading
from bitsweep.quantize.layers import find_layers
from bitsweep.results.model import Export, TensorInfo
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.data import export, export_model, inputs_for, write_image
from helpers.graphs import Builder, reference
from helpers.language import VOCABULARY, small_tokenizer

LINEAR = {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 2}


def ours(path, size, preprocessing):
    return load_input(
        Entry(str(path)), TensorInfo(name="x", dtype="float32", shape=(1, 3, *size)), preprocessing
    )


@pytest.mark.parametrize("name", ["squeezenet1_1.IMAGENET1K_V1", "mobilenet_v2.IMAGENET1K_V2"])
def test_torchvisions_own_preprocessing(tmp_path, name):
    source, path = (
        architecture(Model(source=f"torchvision:{name}"), Loading(False)),
        write_image(tmp_path / "a.png", size=(333, 250)),
    )
    kind, _, tag = name.partition(".")
    theirs = torchvision.models.get_model_weights(kind)[tag].transforms()(Image.open(path))
    np.testing.assert_allclose(
        ours(path, theirs.shape[1:], source.preprocessing)[0], theirs, atol=1e-5
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("DeiTImageProcessor", {}),
    ],
)
def test_transformers_own_preprocessing(tmp_path, kind, settings):
    processor, path = (
        getattr(transformers, kind)(**settings),
        write_image(tmp_path / "a.png", size=(320, 256)),
    )
    theirs = processor(Image.open(path), return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(ours(path, *_image_settings(processor)), theirs, atol=0.04)


def test_a_text_encoder_compiles_and_is_scored_on_text(tmp_path):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "intermediate_size": 48,
    }
    network = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=VOCABULARY, **sizes)
    ).eval()
    for part in (network, small_tokenizer()):
        part.save_pretrained(tmp_path / "bert")
    paths = tmp_path / "model.onnx", tmp_path / "model.json"
    export_model(Model(source=f"hf:{tmp_path / 'bert'}"), {"input_ids": [1, 20]}, *paths)
    scored, calibrating = (inputs_for(paths[1], name) for name in ("evaluation", "calibration"))
    assert len(scored) > 20 and not {*scored.samples.items} & {*calibrating.samples.items}
    ids, mask, kinds = next(scored.batches(2))[0]
    mask[1, 12:] = 0
    expected = network(*map(torch.tensor, (ids, mask, kinds))).logits.detach().numpy()
    assert (
        relative_error([Compiled(onnx.load(paths[0]), batch=2).once(ids, mask, kinds)], [expected])
        < 1e-4
    )


def test_a_module_in_training_mode_is_exported_as_in_eval_mode(tmp_path):
    layers = [
        {"_target_": "torch.nn.BatchNorm2d", "num_features": 3},
        {"_target_": "torch.nn.Dropout"},
    ]
    model = Model(
        module={"_target_": "torch.nn.Sequential", "_args_": layers}, inputs={"x": [1, 3, 2, 2]}
    )
    export_model(model, {}, tmp_path / "model.onnx", tmp_path / "model.json")
    x = np.full((1, 3, 2, 2), 5, np.float32)
    np.testing.assert_allclose(reference(onnx.load(tmp_path / "model.onnx"), x)[0], x, 1e-4)


def test_layers_are_known_by_their_modules(tmp_path):
    layers = [
        {"_target_": "torch.nn.Conv1d", "_args_": [3, 4, 1]},
        {"_target_": "torch.nn.BatchNorm1d", "num_features": 4},
        {
            "_target_": "torch.nn.Sequential",
            "_args_": [{"_target_": "torch.nn.Linear", "_args_": [5, 2]}],
        },
    ]
    model = Model(
        module={"_target_": "torch.nn.Sequential", "_args_": layers}, inputs={"x": [1, 3, 5]}
    )
    export_model(model, {}, tmp_path / "model.onnx", tmp_path / "model.json")
    found = find_layers(onnx.load(tmp_path / "model.onnx").graph)
    assert [layer.known_as for layer in found] == ["0", "2.0"]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_checkpoint_is_loaded_but_never_unpickled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = torch.nn.Linear(3, 2).state_dict()
    torch.save({"epoch": 3, "model": state}, "good.pt")
    loaded = create(Model(module=LINEAR, checkpoint="good.pt"))
    assert torch.equal(loaded.module.weight, state["weight"]) and not loaded.has_random_weights
    assert create(Model(module=LINEAR)).has_random_weights
    torch.save({"weight": Trap()}, "zipped.pt")
    Path("plain.pt").write_bytes(pickle.dumps(Trap(), 2))
    for name in ("zipped.pt", "plain.pt"):
        with pytest.raises(BitsweepError, match="pickled objects"):
            create(Model(module=LINEAR, checkpoint=name))
    assert not Path("sprung").exists()
    with pytest.raises(BitsweepError, match=r"does not fit the model.*size mismatch"):
        create(Model(module={**LINEAR, "in_features": 4}, checkpoint="good.pt"))


def test_a_size_setting_fixes_an_open_channels_last_input(tmp_path):
    g = Builder()
    onnx.save(g.model(g("Relu", g.input([-1, "H", "W", 3]))), tmp_path / "m.onnx")
    export_model(
        Model(source=str(tmp_path / "m.onnx"), preprocessing={"size": [20, 30]}),
        {},
        tmp_path / "a.onnx",
        tmp_path / "a.json",
    )
    assert inputs_for(tmp_path / "a.json", count=1).sample(0)[0].shape == (1, 20, 30, 3)


def test_a_batch_that_comes_second_is_one_sample(tmp_path):
    g = Builder()
    model = g.model(g("Relu", g.input(["steps", "batch_size", 5])))
    info = Export.read(export(model, tmp_path, {"input0": [7, 1, 5]})[1]).model
    assert (info.inputs[0].shape, info.fixed_batch) == ((7, 1, 5), 1)


def test_a_model_that_gives_only_its_winning_class(tmp_path):
    g = Builder()
    pooled = g("Flatten", g("GlobalAveragePool", g.input(["N", 3, 8, 8])))
    model = g.model(g("ArgMax", g("MatMul", pooled, np.ones((3, 1001))), axis=1, keepdims=0))
    assert Export.read(export(model, tmp_path)[1]).model.is_imagenet_classifier


def test_an_old_squeeze_of_a_longer_axis_is_refused(tmp_path):
    g = Builder(opset=11)
    with pytest.raises(BitsweepError):
        export(g.model(g("Squeeze", g.input([1, 4, 1, 1]), axes=[1])), tmp_path)
