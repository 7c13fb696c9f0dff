"""A library's own table of calls and its threads, against TVM's virtual machine."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi

from bitsweep.compiler.ir.markers import DEBUG_COPY
from bitsweep.results.library import read_info
from bitsweep.runtimes.tvm_library import TvmLibrary
from helpers.compiling import THREADS
from helpers.graphs import Builder, reference, residual_network
from helpers.verifying import Row

pytestmark = pytest.mark.xdist_group("native")
IMAGES = np.random.default_rng(0).standard_normal((4, 1, 3, 40, 48), np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = residual_network(size=IMAGES.shape[3:], classes=10)
    return Row(model, tmp_path_factory.mktemp("native")).compile().library


def answers(path, threads=THREADS):
    library = TvmLibrary(path, threads, 1)
    return np.array([library.run([image])[0] for image in IMAGES])


def test_any_number_of_callers_and_threads_get_the_bits_of_the_bytecode(path):
    twin = TvmLibrary(path, THREADS, 1).machine[DEBUG_COPY]
    expected = np.array([twin(tvm.runtime.tensor(image)).numpy() for image in IMAGES])
    assert len(np.unique(expected)) == expected.size and read_info(path).program.main.functions

    def call(_):
        main = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]
        return [[main(tvm.runtime.tensor(x)).numpy() for x in IMAGES] for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        assert (np.array(list(pool.map(call, range(4)))) == expected).all()
    for threads in (1, THREADS):
        np.testing.assert_array_equal(answers(path, threads), expected)


def test_a_strided_input_is_refused(path):
    strided = torch.zeros(1, 40, 48, 3).permute(0, 3, 1, 2)
    with pytest.raises(ValueError, match="contiguous"):
        TvmLibrary(path, THREADS, 1).machine["main"](tvm_ffi.from_dlpack(strided))


def test_a_forked_process_runs_it_too(path):
    library, context = TvmLibrary(path, THREADS, 1), multiprocessing.get_context("fork")
    (expected,), results = library.run([IMAGES[0]]), context.SimpleQueue()
    main, image = library.machine["main"], tvm.runtime.tensor(IMAGES[0])
    child = context.Process(target=lambda: results.put(main(image).numpy()))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and (results.get() == expected).all()


def test_a_final_reshape_is_no_copy(tmp_path):
    g = Builder()
    scores = g("Conv", g.input([1, 21, 8, 8]), np.eye(21).reshape(21, 21, 1, 1))
    model = g.model(g("Resize", scores, "", [1, 1, 4, 4], mode="linear"))
    library, x = (
        Row(model, tmp_path).compile().library,
        IMAGES.ravel()[: 21 * 64].reshape(1, 21, 8, 8),
    )
    assert read_info(library).program.main.functions[-1].startswith("resample")
    np.testing.assert_allclose(
        *TvmLibrary(library, THREADS, 1).run([x]), *reference(model, x), atol=1e-5
    )


def test_results_that_no_kernel_writes_alone_are_copied(tmp_path):
    g, x = Builder(), np.arange(6, dtype=np.float32).reshape(1, 6)
    given = g.input(x.shape)
    twice = g("Add", given, given)
    views = (g("Reshape", each, g.constant([1, 2, 3], "int64")) for each in (given, twice))
    model = g.model(twice, *views, g("Identity", given), g("Identity", [[1.0, 2.0]]))
    library = TvmLibrary(path := Row(model, tmp_path).compile().library, THREADS, 1)
    assert "copy" in read_info(path).program.main.functions
    for got, expected in zip(library.run([x]), reference(model, x), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
