"""Files at opsets after the normal form's, as torch writes them today."""

import numpy as np
import onnx
import pytest

from bitsweep.graph.normal_form import normalize
from bitsweep.results.model import SizeRange
from bitsweep.support.errors import BitsweepError
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference
from helpers.ordinary import assert_runs_like, exported, in_int8


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_normal_form_agrees(model, *inputs):
    normal = normalize(model, {})
    for got, want in zip(reference(normal, *inputs), reference(model, *inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


def test_rms_normalization_by_hand(tmp_path):
    g = Builder(23)
    model = g.model(g("RMSNormalization", g.input([1, 2]), [1, 2], epsilon=0.0))
    got = Compiled(exported(model, tmp_path))(np.array([[3, 4]], np.float32))
    np.testing.assert_allclose(got, [[0.8485, 2.2627]], atol=5e-5)


def decoder_block():
    """With grouped keys, rotary embeddings and a gated feed-forward layer."""
    g, width = Builder(24), 32

    def dense(source, outputs):
        return g(
            "MatMul", source, np.random.default_rng(len(g.nodes)).normal(0, 0.2, (width, outputs))
        )

    x = g.input(["N", "length", width])
    count = g("Gather", g("Shape", x), g.constant(1, "int64"))
    positions = g("Range", g.constant(0, "int64"), count, g.constant(1, "int64"))
    positions = g("Expand", positions, g("Shape", x, end=2))
    angles, normal = noise(16, 4), g("RMSNormalization", x, noise(width))
    query, key = (
        g(
            "RotaryEmbedding",
            dense(normal, 8 * n),
            np.cos(angles),
            np.sin(angles),
            positions,
            num_heads=n,
        )
        for n in (4, 2)
    )
    mixed = g(
        "Attention", query, key, dense(normal, 16), q_num_heads=4, kv_num_heads=2, is_causal=1
    )
    x = g("Add", x, dense(mixed, width))
    return g.model(g("Mul", g("Swish", dense(x, 16)), dense(x, 16)))


def test_a_decoder_block_runs_at_every_length_with_our_kernels():
    model, lengths = decoder_block(), {"length": SizeRange(low=1, high=16, usual=8)}
    normal = normalize(model, {"input0": [1, "length", 32]})
    normal.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    compiled = Compiled(normal, ranges=lengths)
    assert compiled.count("attention") == compiled.count("rms_norm") == 1
    for length in (1, 7, 16):
        x = noise(1, length, 32)
        np.testing.assert_allclose(compiled(x), reference(model, x)[0], 1e-4, 1e-4)


def test_a_decoder_block_in_int8(tmp_path):
    model, x = decoder_block(), noise(1, 6, 32)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 6
    got, (want,) = Compiled(in_int8(model, tmp_path))(x), reference(model, x)
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize("mask", [None, "bool", "float32"])
@pytest.mark.parametrize("past", [0, 3])
@pytest.mark.parametrize("options", [{"is_causal": 1}, {"scale": 0.7, "softcap": 2.0}])
def test_attention(opset, mask, past, options):
    g, given = Builder(opset), [noise(2, 4, 5, 8), noise(2, 2, 5, 8), noise(2, 2, 5, 6)]
    inputs = [g.input(["N", *array.shape[1:]]) for array in given]
    bias = noise(5, 5 + past)
    bias[:, 0] = 1
    inputs.append(g.constant(bias > 0 if mask == "bool" else bias, mask) if mask else "")
    cache = [noise(2, 2, past, 8), noise(2, 2, past, 6)] if past else []
    g("Attention", *inputs, *(g.input(["N", *array.shape[1:]]) for array in cache), **options)
    g.nodes[-1].output.extend(["keys", "values"] if past else [])
    assert_normal_form_agrees(g.model(*g.nodes[-1].output), *given, *cache)


def test_a_query_that_may_see_no_key_gives_zeros(tmp_path):
    g = Builder(23)
    x = g.input([1, 1, 2, 4])
    model = g.model(g("Attention", x, x, x, g.constant([[0, 0], [0, 1]], "bool")))
    given = noise(1, 1, 2, 4)
    got = Compiled(normalize(model, {}))(given)
    np.testing.assert_allclose(got[0, 0], [np.zeros(4), given[0, 0, 1]], atol=1e-6)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rotated", [0, 4])
def test_rotary_embedding(interleaved, rotated):
    g, angles = Builder(23), noise(2, 5, (rotated or 8) // 2)
    options = {"interleaved": interleaved, "rotary_embedding_dim": rotated}
    turned = g("RotaryEmbedding", g.input([2, 3, 5, 8]), np.cos(angles), np.sin(angles), **options)
    assert_normal_form_agrees(g.model(turned), noise(2, 3, 5, 8))


@pytest.mark.parametrize("opset", [22, 23, 24, 25])
def test_older_operators_at_a_newer_opset(opset):
    g = Builder(opset)
    x = g("HardSwish", g("Conv", g.input(["N", 3, 8, 8]), noise(4, 3, 3, 3)))
    x = g("MaxPool", g("Pad", x, g.constant([0, 0, 1, 1] * 2, "int64")), kernel_shape=[2, 2])
    x = g.round_trip(g("InstanceNormalization", x, noise(4), noise(4)), 0.05, 128)
    x = g("Flatten", g("Transpose", g("GlobalAveragePool", x), perm=[0, 2, 3, 1]))
    model = g.model(g("Cast", g("Mish", x), to=onnx.TensorProto.DOUBLE))
    assert_normal_form_agrees(model, noise(2, 3, 8, 8))


def test_an_operator_with_no_older_spelling_is_refused_by_name():
    g = Builder(24)
    model = g.model(g("TensorScatter", g.input([1, 4, 2]), g.input([1, 1, 2])))
    with pytest.raises(BitsweepError, match=r"TensorScatter.*Export it at opset 21"):
        normalize(model, {})


def test_torchs_export_at_opset_23(tmp_path):
    import torch

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.project = torch.nn.RMSNorm(16), torch.nn.Linear(16, 48)

        def forward(self, x):
            parts = self.project(self.norm(x)).reshape(1, 5, 3, 2, 8).permute(2, 0, 3, 1, 4)
            return torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True)

    torch.manual_seed(0)
    x = noise(1, 5, 16)
    program = torch.onnx.export(Block().eval(), (torch.tensor(x),), opset_version=23, verbose=False)
    model = program.model_proto
    assert {"RMSNormalization", "Attention"} <= {node.op_type for node in model.graph.node}
    assert_runs_like(model, exported(model, tmp_path), x)
