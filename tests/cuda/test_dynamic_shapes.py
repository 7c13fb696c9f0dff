"""Libraries with ranges of sizes, under the emulator."""

import subprocess

import numpy as np
import pytest
import torch
import transformers

from bitsweep.compiler.emit.cuda.tables import IMAGE
from bitsweep.models.settings import Model
from bitsweep.results.library import read_info
from bitsweep.results.model import SizeRange
from bitsweep.runtimes.cuda.emulator import build_driver
from bitsweep.ship.cuda import export_cuda
from helpers.cuda import Emulated, target, without_nvcc  # noqa: F401
from helpers.data import export, export_model
from helpers.graphs import Builder, residual_network
from helpers.language import VOCABULARY, small_tokenizer
from helpers.precisions import bundled
from helpers.verifying import Row

pytestmark = pytest.mark.usefixtures("without_nvcc")


def test_an_encoder_passes_verification_at_every_size(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, intermediate_size=48, initializer_range=0.2, **sizes
    )
    for part in (transformers.BertModel(config), small_tokenizer()):
        part.save_pretrained(tmp_path / "source")
    files = tmp_path / "model.onnx", tmp_path / "model.json"
    export_model(Model(source=f"hf:{tmp_path / 'source'}"), {"input_ids": ["1..2", "1..9"]}, *files)
    row = Row(files, tmp_path, bundled("fp16"), target=target()).compile()
    assert row.verify()["method"] == "kernels"
    info = read_info(row.library)
    assert [size.high for size in info.program.main.dimensions] == [2, 9]
    # A residual connection must not take its dense layers off the tensor cores.
    dense = [step for step in info.program.main.steps if step.function.startswith("dense")]
    assert dense and all(step.launches[0].tensor_maps for step in dense)


def test_a_range_of_batches_passes_verification_and_its_exports_check(tmp_path):
    model = residual_network()
    (image,) = model.graph.input
    shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim[1:]]
    files = export(model, tmp_path, {image.name: ["1..3", *shape]})
    row = Row(files, tmp_path, bundled("int8"), target=target()).compile()
    assert row.verify()["method"] == "kernels"
    shipped, given = tmp_path / "shipped", np.random.default_rng(0).random((2, *shape), np.float32)
    export_cuda(row.library, row.source, [given], shipped, "net")
    (shipped / IMAGE).write_text("none")
    build_driver(read_info(row.library).program, shipped).rename(shipped / "libcuda.so.1")
    build = "g++", "-std=c++17", "interface.cc", "-x", "c", "check.c", "-ldl", "-o", "check"
    subprocess.run(build, cwd=shipped, check=True)
    variables = {"LD_LIBRARY_PATH": str(shipped)}
    assert "passed" in subprocess.check_output("./check", cwd=shipped, env=variables, text=True)


def test_more_sizes_than_graphs_are_kept_and_none_outside_the_range():
    rng, g = np.random.default_rng(0), Builder()
    table = rng.standard_normal((50, 3), np.float32)
    rows = g("Gather", table, g.input([1, "length"], "int64"))
    model = g.model(g("CumSum", rows, g.constant(1, "int64")))
    library = Emulated(model, ranges={"length": SizeRange(low=2, high=300, usual=8)})
    for length in (*range(300, 1, -1), 300, 2):
        ids = rng.integers(0, 50, (1, length))
        np.testing.assert_allclose(library(ids), table[ids].cumsum(1), atol=1e-4)
    for length in (1, 301):
        with pytest.raises(ValueError, match=f"size 0 is {length}, and must be from 2 to 300"):
            library(np.zeros((1, length), np.int64))
    with pytest.raises(ValueError, match="50"):
        library(np.array([[0] * 200 + [50]]))
