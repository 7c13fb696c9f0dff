"""Decoders with grouped queries, windows, capped scores and rotations, under the emulator."""

import numpy as np
import pytest
import tvm

from bitsweep.compiler.backends.algorithm import KernelData
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.plain import PlainKernel
from bitsweep.models.settings import Model
from bitsweep.results.library import read_info
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.device import Device
from bitsweep.tuning.bench import Bench, Trial
from helpers.compiling import Machine, context_of
from helpers.cuda import target, without_nvcc  # noqa: F401
from helpers.data import export_model
from helpers.decoders import save_decoder
from helpers.precisions import bundled
from helpers.verifying import Row

pytestmark = pytest.mark.usefixtures("without_nvcc")


@pytest.mark.parametrize(("family", "precision"), [("llama", "w4g32"), ("gemma3_text", "fp16")])
def test_a_decoder_passes_verification_with_its_cache(tmp_path, family, precision):
    save_decoder(tmp_path / "source", family, max_position_embeddings=14)
    files = tmp_path / "model.onnx", tmp_path / "model.json"
    export_model(Model(source=f"hf:{tmp_path / 'source'}"), {"input_ids": [1, 13]}, *files)
    row = Row(files, tmp_path, bundled(precision), target=target()).compile()
    assert row.verify()["method"] == "kernels"
    steps = read_info(row.library).program.entries["decode"].steps
    dense = [step.launches[0].kernel for step in steps if step.function.startswith("dense")]
    assert dense and all("one_row" in kernel for kernel in dense)


def expected_attention(op, query, key, value, cosines, sines):
    """Of one text, whose tensors are [token][head][channel]."""

    def rotated(x):
        low, high = np.split(x.astype(np.float64), 2, axis=-1)
        return x * cosines[:, None] + np.concatenate([-high, low], -1) * sines[:, None]

    key, value = (np.repeat(x, op.heads // op.key_heads, 1) for x in (rotated(key), value))
    scores = np.einsum("qhc,khc->hqk", rotated(query), key) * op.scale
    scores = op.softcap * np.tanh(scores / op.softcap)
    age = np.subtract.outer(*[np.arange(len(query))] * 2)
    shares = np.exp(scores) * ((age >= 0) & (age < op.window))
    return np.einsum("hqk,khc->qhc", shares / shares.sum(-1, keepdims=True), value)


def test_heads_of_any_size_are_rotated_grouped_capped_and_windowed():
    """The cache is filled by NumPy up to `first`, and holds NaN after it."""
    rng, tokens, first, size, value_size = np.random.default_rng(0), 12, 7, 10, 7
    traits = {"rotates": True, "is_causal": True, "window": 6, "softcap": 1.5}
    op = Attention(6, 2, size, value_size, 0.4, **traits)
    shapes = (tokens, 6, size), (tokens, 2, size), (tokens, 2, value_size), *[(tokens, size)] * 2
    query, key, value, cosines, sines = (rng.standard_normal(x, np.float32) for x in shapes)
    cosines[:first], sines[:first] = 1, 0
    cache = np.full((1, 2, 2, 32, size), np.nan, np.float32)
    cache[0, 0, :, :first] = key[:first].swapaxes(0, 1)
    cache[0, 1, :, :first, :value_size] = value[:first].swapaxes(0, 1)
    sources = [x[first:].reshape(1, tokens - first, -1) for x in (query, key, value)]
    sources += cosines[first:], sines[first:]
    places = np.arange(first, tokens)[None], np.array([0]), np.zeros(1, np.int32), cache

    context, forms = context_of(Machine(cuda="sm_90"), "O3"), tuple(x.shape for x in sources)
    kernel = PlainKernel(op, forms, forms, cache.shape)
    (choice,) = context.backend.choices(kernel, ())
    signature, _ = context.backend.prepare(kernel, choice, KernelData(weights=()))
    mixed = tvm.runtime.tensor(np.zeros((1, tokens - first, 6 * value_size), np.float32))
    inputs = list(map(tvm.runtime.tensor, (*sources, *places)))
    trial = Trial(context.backend.function(signature, choice), [], inputs, [mixed])
    with Bench(context, device=Device(ProbedTarget(**target()))).timers([trial]) as (run,):
        run()
    expected = expected_attention(op, query, key, value, cosines, sines)[first:]
    np.testing.assert_allclose(mixed.numpy().reshape(expected.shape), expected, atol=1e-5)
