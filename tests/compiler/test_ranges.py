"""One library for every length or batch in a range."""

import numpy as np
import onnx
import pytest
import torch
import transformers

from bitsweep.data.inputs import Inputs
from bitsweep.models.settings import Model
from bitsweep.results.compilation import Compilation
from bitsweep.results.model import Export
from bitsweep.runtimes.tvm_library import TvmLibrary
from bitsweep.support.errors import BitsweepError, ConfigError
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.compiling import THREADS
from helpers.data import export, export_model, inputs_for
from helpers.graphs import Builder, reference, residual_network
from helpers.language import VOCABULARY, small_tokenizer
from helpers.precisions import bundled
from helpers.verifying import Row

pytestmark = pytest.mark.xdist_group("ranges")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, intermediate_size=48, initializer_range=0.2, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    files = folder / "model.onnx", folder / "model.json"
    export_model(Model(source=f"hf:{folder}"), {"input_ids": ["1..3", "1..200"]}, *files)
    return files


@pytest.mark.parametrize("precision", [None, "int8"])
def test_an_encoder_takes_every_size_on_our_kernels(bert, tmp_path, precision):
    row = Row(bert, tmp_path, precision and bundled(precision)).compile()
    assert row.verify()["method"] == "kernels"
    operators = Compilation.read(tmp_path / "compile.json").operators
    assert not any("TVM" in each.implementation for each in operators if each.multiply_adds)
    library, model, rng = (
        TvmLibrary(row.library, THREADS, 1),
        onnx.load(row.source),
        np.random.default_rng(0),
    )
    for shape in ((1, 1), (1, 2), (3, 7), (1, 17), (2, 128), (3, 200)):
        mask = (rng.random(shape) < 0.8) | (np.arange(shape[1]) == 0)
        inputs = [rng.integers(0, VOCABULARY, shape), mask.astype(int), rng.integers(0, 2, shape)]
        for got, expected in zip(library.run(inputs), reference(model, *inputs), strict=True):
            np.testing.assert_allclose(got, expected, atol=0.1 if precision else 1e-4)
    for shape, limits in (
        ((1, 201), "axis 1 .* 1 to 200"),
        ((4, 5), "axis 0 of input_ids .* 1 to 3"),
    ):
        with pytest.raises(ValueError, match=limits):
            library.run([np.zeros(shape, np.int64)] * 3)


def test_texts_keep_their_lengths_but_for_calibration(bert, tmp_path):
    texts = ["A bridge.", "The river ran under the old stone bridge. " * 40, "It stood for years."]
    (table := tmp_path / "texts.csv").write_text("\n".join(["text", *texts]))
    lengths = [min(len(small_tokenizer()(text).input_ids), 200) for text in texts]

    def drawn(split, batch):
        inputs: Inputs = inputs_for(bert[1], split, path=str(table))
        return [arrays[0].shape[1] for arrays, _ in inputs.batches(batch)]

    assert drawn("evaluation", 1) == lengths and lengths[1] == 200
    assert drawn("evaluation", 2) == [200, lengths[2]]
    assert drawn("calibration", 1) == [128] * 3
    assert [each.open_axes for each in Export.read(bert[1]).model.outputs] == [{1: "length"}, {}]


def test_an_image_model_takes_every_batch(tmp_path):
    files = export(residual_network(classes=10), tmp_path, {"input0": ["1..5", 3, 20, 24]})
    row = Row(files, tmp_path, bundled("int8"), batch=2).compile()
    assert row.verify()["method"] == "kernels"
    assert Compilation.read(tmp_path / "compile.json").integer_share == 100
    library, x = (
        TvmLibrary(row.library, THREADS, 1),
        np.random.default_rng(0).random((5, 3, 20, 24), "f4"),
    )
    (together,) = library.run([x])
    np.testing.assert_array_equal(together, [library.run([each[None]])[0][0] for each in x])
    with pytest.raises(BitsweepError, match=r"6 is outside the range 1\.\.5"):
        Row(files, tmp_path, batch=6).compile()


def test_sizes_that_are_computed_from_a_range_stay_known(tmp_path):
    g = Builder()
    x, other = g.input(["N", "time", 16]), g.input(["N", "time"])

    def whole(*values):
        return g.constant(values, "int64")

    length = g("Shape", x, start=1, end=2)
    later = g("Slice", x, g("Div", length, whole(2)), whole(-1), whole(1))
    pairs = g("Reshape", later, g("Concat", whole(0), whole(-1), whole(8), axis=0))
    steps = g("Range", g.constant(1, "int64"), g("Squeeze", length), g.constant(2, "int64"))
    last = g("Gather", other, g.constant(-1, "int64"), axis=1)
    model = g.model(g("Softmax", pairs, axis=1), steps, g("Mul", last, g("Cast", length, to=1)))
    row = Row(export(model, tmp_path, {"input0": [1, "4..40", 16]}), tmp_path).compile()
    library, rng = TvmLibrary(row.library, THREADS, 1), np.random.default_rng(0)
    assert library.machine["time_calls"]
    for size in (4, 9, 40):
        inputs = [rng.standard_normal(shape, np.float32) for shape in ((1, size, 16), (1, size))]
        for got, expected in zip(library.run(inputs), reference(model, *inputs), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


def test_what_cannot_have_a_range_is_refused(tmp_path):
    g = Builder()
    model = g.model(g("Relu", g.input([1, 3, "height", 32])))
    with pytest.raises(BitsweepError, match="Only its batch can"):
        export(model, tmp_path, {"input0": [1, 3, "32..64", 32]})
    with pytest.raises(BitsweepError, match="Only open sizes can be set"):
        export(model, tmp_path, {"input0": ["1..4", 3, 32, 32]})


def test_a_range_as_it_is_typed():
    def shape(text):
        return (
            resolve_sweep([f"+shapes.gpt2.input_ids=[1,{text}]"]).model("gpt2").shapes["input_ids"]
        )

    assert shape("1..512") == (1, "1..512") and shape("8..8") == (1, 8)
    for text in ("0..4", "9..2", "1...5", "..5"):
        with pytest.raises(ConfigError, match=r"LOW\.\.HIGH"):
            shape(text)
