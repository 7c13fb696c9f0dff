"""CUDA's loop nests, run thread by thread on the CPU, and built for a GPU where nvcc is at hand."""

import numpy as np
import pytest

from bitsweep.compiler.backends.cuda.backend import to_ptx
from bitsweep.compiler.emit.build import context_for
from bitsweep.compiler.emit.vm import build
from bitsweep.results.target import ProbedTarget
from bitsweep.support.numerics import relative_error
from bitsweep.targets.cpu_features import resolve
from bitsweep.targets.machine_code import by_cuda_kernel, telling_instructions
from bitsweep.targets.toolchain import find_nvcc
from helpers.compiling import Compiled, Machine, imported, pass_list
from helpers.graphs import Builder, attention, reference, residual_network
from helpers.integers import exact_case
from helpers.precisions import bundled, quantized
from helpers.shapes import draw_convolution

# With AVX-512, LLVM miscompiles some of these scalar loops as it vectorizes them.
THREAD_BY_THREAD = Machine("generic", as_cuda=True)


def any_tiling(rng):
    return lambda choices: choices[rng.integers(len(choices))]


@pytest.mark.parametrize("kind", ["plain", "pointwise", "stem"])
@pytest.mark.parametrize("seed", range(3))
def test_integer_sums_are_exact_under_any_tiling(kind, seed):
    rng = np.random.default_rng(seed)
    model, x, expected = exact_case(rng, kind)
    compiled = Compiled(model, THREAD_BY_THREAD, choose=any_tiling(rng))
    assert compiled.count("dp4a") == 1
    np.testing.assert_array_equal(compiled(x), expected)


@pytest.mark.parametrize("kind", ["plain", "stem"])
@pytest.mark.parametrize("seed", range(2))
def test_floats_under_any_tiling(kind, seed):
    rng, g = np.random.default_rng(seed), Builder()
    shape, weights, attributes = draw_convolution(rng, kind)
    y = g(
        "Conv", g.input(shape), rng.normal(size=weights), rng.normal(size=weights[0]), **attributes
    )
    y = g(
        "AveragePool", g("Gelu", y), kernel_shape=[2, 2], pads=[1, 0, 0, 1], count_include_pad=seed
    )
    model, x = g.model(y), rng.standard_normal(shape, np.float32)
    compiled = Compiled(model, THREAD_BY_THREAD, choose=any_tiling(rng))
    assert relative_error([compiled(x)], reference(model, x)) < 1e-5


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("int8", 0.02), ("fp16", 1e-3), ("w4g32a16", 1e-3)]
)
def test_a_network_with_its_halos_and_fused_steps(tmp_path, precision, tolerance):
    model, x = quantized(residual_network(classes=20), tmp_path, bundled(precision))
    assert relative_error([Compiled(model, THREAD_BY_THREAD)(x)], reference(model, x)) < tolerance


@pytest.mark.skipif(not find_nvcc(), reason="nvcc is not installed")
@pytest.mark.parametrize(
    ("network", "precision", "instruction", "layers"),
    [(residual_network, "int8", "dp4a", 6), (attention, "w4g32a16", "fma", 4)],
)
def test_nvcc_builds_every_kernel(tmp_path, network, precision, instruction, layers):
    model, _ = quantized(network(), tmp_path, bundled(precision))
    context = context_for(
        ProbedTarget(llvm=resolve("host"), threads=1, cuda="sm_90"), pass_list("O3")
    )
    _, source = context.backend.source(build(imported(model), context).mod)
    ptx = by_cuda_kernel(to_ptx(source, "sm_90"))
    ours = [
        each.function for each in context.implementations if each.function and each.multiply_adds
    ]
    assert len(ours) == layers and by_cuda_kernel(source).keys() == ptx.keys()
    assert all(
        instruction in telling_instructions(ptx[name]) and "bar.sync" in ptx[name] for name in ours
    )
