"""prefill and decode, under the emulator."""

import subprocess

import numpy as np
import onnx
import pytest
import torch
import transformers
import tvm

from bitsweep.compiler.emit.build import compile_model
from bitsweep.compiler.emit.cuda.tables import IMAGE
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.generation import generation_of
from bitsweep.measure.verify import verify
from bitsweep.models.settings import Model
from bitsweep.results.library import read_info
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.cuda.emulator import build_driver
from bitsweep.runtimes.device import Device
from bitsweep.runtimes.generation import Generation
from bitsweep.runtimes.tvm_library import TvmLibrary
from bitsweep.ship.cuda import export_cuda
from bitsweep.support.errors import BitsweepError
from bitsweep.support.numerics import relative_error
from helpers.compiling import THREADS, bundled_plan
from helpers.cuda import target, without_nvcc  # noqa: F401
from helpers.data import export_model, inputs_for
from helpers.language import LENGTH, POSITIONS, VOCABULARY, save_small_gpt2
from helpers.precisions import bundled, quantize
from helpers.stored import read_result, write_result

pytestmark = [pytest.mark.xdist_group("cuda generation"), pytest.mark.usefixtures("without_nvcc")]
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, POSITIONS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    model = Model(source=f"hf:{save_small_gpt2(folder / 'source')}")
    export_model(model, {"input_ids": [1, LENGTH]}, folder / "model.onnx", folder / "model.json")
    write_result(folder / "target.json", {}, target())
    return folder


def compiled(folder, source, batch=1):
    files = source.with_suffix(f".b{batch}.so"), folder / "compile.json"
    compile_model(
        source,
        folder / "model.json",
        folder / "target.json",
        None,
        bundled_plan("O3"),
        batch,
        *files,
    )
    return files[0]


def test_any_prompt_gives_transformers_logits_with_either_cache(folder):
    path = compiled(folder, folder / "model.onnx")
    library = TvmLibrary(path, THREADS, 1, Device(ProbedTarget(**target())))
    generation = generation_of(library, decoder := read_info(path).decoder)
    network = transformers.GPT2LMHeadModel.from_pretrained(folder / "source").requires_grad_(False)
    expected = network(torch.tensor(TOKENS[None])).logits[0].numpy()
    for prompt in (1, 7, 16, 33, POSITIONS - 2):
        got = [
            generation.prefill(TOKENS[:prompt].tolist()),
            *map(generation.decode, TOKENS[prompt:][:2]),
        ]
        assert relative_error([np.array(got)], [expected[prompt - 1 :][:3]]) < 1e-4

    def step(name, tokens, first, cache):
        given = (tvm.runtime.tensor(np.array(each, np.int64)) for each in ([tokens], [first]))
        return library.machine[name](*given, cache)

    assert decoder.cache_shape == (2, 2, 2, 64, 32)
    caches = [tvm.runtime.empty(decoder.cache_shape, "float32") for _ in range(2)]
    step("prefill", TOKENS[:9], 0, caches[0])
    step("prefill", TOKENS[20:29], 0, caches[1])
    logits, _ = step("decode", TOKENS[9:10], 9, caches[0])
    assert relative_error([logits.numpy().ravel()], [expected[9]]) < 1e-4
    generation = Generation(extend := library.extender(decoder), decoder.positions)
    generation.prefill(TOKENS[:5].tolist())
    step("prefill", TOKENS[20:29], 0, caches[1])
    for name, count, first in (("prefill", 2, 6), ("decode", 1, 6), ("decode", 1, POSITIONS - 1)):
        with pytest.raises(ValueError, match=f"position is {first}, and the cache holds 5 tokens"):
            extend(name, TOKENS[None, :count], np.array([first]))
    # Neither those calls nor one with another cache has touched the session's own.
    assert relative_error([generation.decode(TOKENS[5])], [expected[5]]) < 1e-4
    with pytest.raises(ValueError, match="token must be below"):
        generation.prefill([VOCABULARY])
    with pytest.raises(ValueError, match=f"from 1 to {POSITIONS} tokens"):
        generation.prefill([0] * (POSITIONS + 1))


def test_several_sequences_give_transformers_logits_and_those_that_each_gets_alone(folder):
    path = compiled(folder, folder / "model.onnx", batch=3)
    library = TvmLibrary(path, THREADS, 3, Device(ProbedTarget(**target())))
    generation = generation_of(library, decoder := read_info(path).decoder)
    network = transformers.GPT2LMHeadModel.from_pretrained(folder / "source").requires_grad_(False)
    texts, positions = np.array([np.roll(TOKENS, shift) for shift in range(3)]), [20, 1, 7]
    expected = network(torch.tensor(texts)).logits.numpy()
    for sequence in (2, 0, 1):
        generation.prefill(texts[sequence, : positions[sequence]], sequence)
    for sequences in ((0, 1, 2), (1, 2), (0, 2)):
        tokens = {sequence: texts[sequence, positions[sequence]] for sequence in sequences}
        for sequence, got in generation.decode_batch(tokens).items():
            assert relative_error([got], [expected[sequence, positions[sequence]]]) < 1e-4
            positions[sequence] += 1
    generation.rewind(1, 2)
    np.testing.assert_array_equal(generation.decode_batch({2: tokens[2]})[2], got)
    extend = library.extender(decoder)
    for shape, first, cause in (
        ((1, 1), [0, 0], "one position"),
        ((1, 1), [-1], "one position"),
        ((1, 1), [-1, -1, -1, 0], "count of sequences is 3"),
        ((2, 2), [0, 0], "for one sequence"),
        ((2, 1), [0, 4], "position is 4, and the cache holds 3 tokens"),
    ):
        with pytest.raises(ValueError, match=cause):
            extend("decode", np.zeros(shape, np.int64), np.array(first))
    with pytest.raises(BitsweepError, match="newer session"):
        generation.decode(0)


def test_an_export_of_several_sequences_passes_its_check(folder, tmp_path):
    path = compiled(folder, folder / "model.onnx", batch=2)
    export_cuda(path, folder / "model.onnx", [TOKENS.reshape(2, LENGTH)], tmp_path, "lm")
    (tmp_path / IMAGE).write_text("none")
    build_driver(read_info(path).program, tmp_path).rename(tmp_path / "libcuda.so.1")
    build = "g++", "-std=c++17", "interface.cc", "-x", "c", "check.c", "-ldl", "-o", "check"
    subprocess.run(build, cwd=tmp_path, check=True)
    variables = {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output("./check", cwd=tmp_path, env=variables, text=True)
    assert "several sequences: error" in printed and "passed" in printed


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "w4g32", "w4g32a16"])
def test_each_precision_passes_verification(folder, precision):
    inputs = inputs_for(folder / "model.json", "calibration", count=8, pooled=True)
    source = folder / f"{precision}.onnx"
    onnx.save(quantize(folder / "model.onnx", inputs, bundled(precision)), source)
    inputs_for(folder / "model.json", "check", count=1)
    path = compiled(folder, source)
    assert read_info(path).decoder
    files = folder / "model.onnx", source, folder / "check.json", folder / "target.json"
    verify(Artifact("tvm", path, 1), *files, THREADS, folder / "verify.json")
    assert read_result(folder / "verify.json")["method"] == "kernels"
