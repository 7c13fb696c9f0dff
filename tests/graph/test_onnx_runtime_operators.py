"""What ONNX Runtime's optimizer and quantizers write for encoders, against ONNX Runtime itself."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from bitsweep.graph.normal_form import normalize, with_batch
from bitsweep.graph.rewrites.qoperators import to_qdq
from bitsweep.results.model import SizeRange
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import Compiled
from helpers.graphs import Builder, reference
from helpers.ordinary import exported, in_int8

IDS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]], np.int32)
SEGMENTS = np.array([[0, 0, 0, 1, 1], [0, 1, 1, 0, 0]], np.int32)
FLAGS = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32)
MASKS = {
    "none": None,
    "lengths": np.array([5, 3], np.int32),
    "flags": np.array([[0, 1, 1, 0, 1], [1, 1, 1, 0, 0]], np.int32),
    "flags by query": np.array([np.tri(5), 1 - np.eye(5)], np.int32),
}


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def input_like(g, array):
    return "" if array is None else g.input(["N", *array.shape[1:]], array.dtype)


def assert_normal_form_agrees(model, *inputs, tolerance=1e-5):
    given = [array for array in inputs if array is not None]
    normal = normalize(to_qdq(model), {})
    assert not any(node.domain for node in normal.graph.node)
    for got, want in zip(reference(normal, *given), reference(model, *given), strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


def encoder(opset=17, length=5):
    """Two of BERT's layers, as the optimizer leaves them."""
    g = Builder(opset)
    ids, segments, flags = (g.input(["N", length], "int32") for _ in range(3))
    tables = noise(10, 16), noise(8, 16), noise(2, 16)
    affine = 1 + noise(16) / 8, noise(1, 16)[0] / 8
    x = g.microsoft("EmbedLayerNormalization", ids, segments, *tables, *affine, flags, outputs=2)
    lengths = f"{x}_1"
    for _ in range(2):
        mixed = g.microsoft("Attention", x, noise(16, 48) / 4, noise(48), lengths, num_heads=2)
        dense = g("MatMul", mixed, noise(16, 16) / 4)
        x = g.microsoft("SkipLayerNormalization", dense, x, *affine, noise(16))
    return g.model(x, dtype="float32")


def test_an_optimized_encoder_runs_at_every_length_with_our_attention_kernel():
    model, lengths = encoder(length="length"), {"length": SizeRange(low=1, high=8, usual=4)}
    normal = normalize(model, {value.name: [1, "length"] for value in model.graph.input})
    compiled = Compiled(with_batch(normal, 2), ranges=lengths)
    assert compiled.count("attention") == 2
    for length in (1, 4, 5):
        given = [array[:, :length].copy() for array in (IDS, SEGMENTS, FLAGS)]
        np.testing.assert_allclose(compiled.once(*given), reference(model, *given)[0], atol=1e-4)


def test_an_optimized_encoder_in_int8(tmp_path):
    model, given = encoder(), (IDS, SEGMENTS, FLAGS)
    got = Compiled(in_int8(model, tmp_path), batch=2).once(*given)
    assert relative_error([got], reference(model, *given)) < 0.05


@pytest.mark.parametrize(("opset", "per_channel"), [(11, False), (17, True)])
def test_an_optimized_encoder_that_was_quantized_dynamically(opset, per_channel, tmp_path):
    quantization.quantize_dynamic(
        encoder(opset),
        path := tmp_path / "theirs.onnx",
        per_channel=per_channel,
        reduce_range=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    theirs, given = onnx.load(path), (IDS, SEGMENTS, FLAGS)
    assert "QAttention" in {node.op_type for node in theirs.graph.node}
    normal = exported(theirs, tmp_path)
    got = [Compiled(normal, batch=2).once(*given)] if per_channel else reference(normal, *given)
    assert relative_error(got, reference(theirs, *given)) < 0.01


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "options",
    [{}, {"unidirectional": 1, "scale": 0.2}, {"qkv_hidden_sizes": [12, 12, 24]}],
)
def test_attention(mask, options):
    g, x = Builder(17), noise(2, 5, 16)
    inputs = input_like(g, x), noise(16, 48) / 4, noise(48), input_like(g, MASKS[mask])
    output = g.microsoft("Attention", *inputs, "", noise(1, 2, 5, 5), num_heads=2, **options)
    # A query that sees only hidden keys has scores near -10000, which float32 holds coarsely.
    assert_normal_form_agrees(g.model(output, dtype="float32"), x, MASKS[mask], tolerance=2e-3)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_multi_head_attention(mask, has_bias):
    g, given = Builder(17), [noise(2, 5, 8), noise(2, 5, 8)[::-1] / 2, noise(2, 5, 12)]
    inputs = [*(input_like(g, array) for array in given), noise(28) if has_bias else ""]
    output = g.microsoft("MultiHeadAttention", *inputs, input_like(g, MASKS[mask]), num_heads=2)
    assert_normal_form_agrees(g.model(output, dtype="float32"), *given, MASKS[mask])


@pytest.mark.parametrize("segments", [None, SEGMENTS])
@pytest.mark.parametrize("mask", [None, MASKS["flags"]])
@pytest.mark.parametrize("positions", [None, IDS % 7])
def test_embed_layer_normalization(segments, mask, positions):
    g = Builder(17)
    inputs = [input_like(g, IDS), input_like(g, segments), noise(10, 16), noise(8, 16)]
    inputs += ["" if segments is None else noise(2, 16), *noise(2, 16)]
    inputs += [input_like(g, mask), input_like(g, positions)]
    g.microsoft("EmbedLayerNormalization", *inputs, outputs=3)
    model = g.model(*g.nodes[-1].output, dtype="float32")
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.INT32
    assert_normal_form_agrees(model, IDS, segments, mask, positions)


def test_quantized_embed_layer_normalization():
    rng, g = np.random.default_rng(0), Builder(17)
    inputs = [input_like(g, IDS), input_like(g, SEGMENTS)]
    shapes = (10, 16), (8, 16), (2, 16), 16, 16
    inputs += [g.constant(rng.integers(0, 256, shape), "uint8") for shape in shapes]
    inputs += [input_like(g, FLAGS), *rng.uniform(0.01, 0.02, 5)]
    inputs += [g.constant(zero, "uint8") for zero in rng.integers(100, 150, 5)]
    output = g.microsoft("QEmbedLayerNormalization", *inputs, outputs=2)
    assert_normal_form_agrees(g.model(output, dtype="float32"), IDS, SEGMENTS, FLAGS)


@pytest.mark.parametrize("operator", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_norms_in_an_opset_that_lacks_them(operator, tmp_path):
    g, x = Builder(11), noise(1, 3, 8)
    weights = g("DequantizeLinear", g.constant(np.eye(8) * 100, "int8"), 0.01)
    output = g(operator, g("MatMul", g.input([1, 3, 8]), weights), noise(8), axis=-1)
    model = g.model(output, dtype="float32")
    np.testing.assert_allclose(reference(exported(model, tmp_path), x), reference(model, x), 1e-5)


@pytest.mark.parametrize("opset", [17, 21])
def test_a_4_bit_product_in_float16_by_hand(opset, tmp_path):
    g = Builder(opset)
    weights = g.constant(np.full((1, 1, 16), 0x99), "uint8"), g.constant([0.5], "float16")
    x = g.input([1, 32], "float16")
    output = g.microsoft("MatMulNBits", x, *weights, K=32, N=1, bits=4, block_size=32)
    got = Compiled(exported(g.model(output, dtype="float16"), tmp_path))(np.ones((1, 32), "f2"))
    np.testing.assert_array_equal(got, np.array([[16]], np.float16), strict=True)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_blocked_products(bits, dtype):
    """The last of three blocks is short, and the zero points do not fill their bytes."""
    rng, g, x = np.random.default_rng(0), Builder(17), noise(2, 80).astype(dtype)
    inputs = [input_like(g, x), g.constant(rng.integers(0, 256, (6, 3, 4 * bits)), "uint8")]
    inputs += [g.constant(rng.uniform(0.1, 1, 18) / 2**bits, dtype)]
    inputs += [g.constant(rng.integers(0, 256, 6 * -(-3 * bits // 8)), "uint8")]
    inputs += ["", g.constant(noise(6), dtype)]
    output = g.microsoft("MatMulNBits", *inputs, K=80, N=6, bits=bits, block_size=32)
    tolerance = 2e-3 if dtype == "float16" else 1e-5
    assert_normal_form_agrees(g.model(output, dtype=dtype), x, tolerance=tolerance)


def blocked_table(stored, bits, has_zeros, dtype):
    rng, g = np.random.default_rng(0), Builder(21)
    per_byte, limits = 8 // bits if stored == np.uint8 else 1, ml_dtypes.iinfo(stored)

    def codes(columns):
        shape = 10, -(-columns // per_byte)
        return g.constant(rng.integers(limits.min, limits.max + 1, shape), stored)

    inputs = codes(48), input_like(g, IDS), g.constant(rng.uniform(0.1, 1, (10, 3)), dtype)
    zeros = codes(3) if has_zeros else ""
    output = g.microsoft("GatherBlockQuantized", *inputs, zeros, bits=bits, block_size=16)
    return g.model(output, dtype=dtype)


@pytest.mark.parametrize(
    ("stored", "bits"), [(ml_dtypes.int4, 4), (ml_dtypes.uint4, 4), (np.uint8, 4), (np.uint8, 8)]
)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blocked_tables(stored, bits, has_zeros):
    assert_normal_form_agrees(blocked_table(stored, bits, has_zeros, "float32"), IDS)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_blocked_table_compiles(dtype, tmp_path):
    model = blocked_table(ml_dtypes.int4, 4, True, dtype)
    got = Compiled(exported(model, tmp_path), batch=2).once(IDS)
    np.testing.assert_allclose(got, reference(model, IDS)[0], 1e-3, strict=True)


@pytest.mark.parametrize(
    ("others", "options", "form"),
    [
        (["", noise(2, 2, 2, 3, 8)], {}, "a cache"),
        ([], {"do_rotary": 1}, "a rotary embedding"),
        ([np.array([5, 5, 0, 1], np.int32)], {}, "a mask of neither"),
    ],
)
def test_other_forms_of_attention_are_refused_by_name(others, options, form):
    g = Builder(17)
    inputs = [g.input([2, 5, 16]), noise(16, 48), noise(48)]
    inputs += [x if isinstance(x, str) else g.constant(x, x.dtype) for x in others]
    output = g.microsoft("Attention", *inputs, num_heads=2, **options)
    with pytest.raises(BitsweepError, match=f"Attention node 'attention0' .*{form}"):
        normalize(g.model(output, dtype="float32"), {})
