"""Machine code is made once, by any number of processes, and never served for other TIR."""

from collections import Counter

import numpy as np
import pytest
from tvm import tirx

from bitsweep.compiler.emit import objects
from bitsweep.compiler.emit.vm import build_library
from bitsweep.compiler.settings import PassPlan
from bitsweep.runtimes.device import Device
from bitsweep.runtimes.tvm_library import TvmLibrary
from bitsweep.support.errors import BitsweepError
from bitsweep.support.forking import map_in_forks
from helpers.compiling import HOST, Machine, context_of, imported, pass_list
from helpers.graphs import Builder, reference

X = np.random.default_rng(0).standard_normal((1, 32), np.float32)


def layers(*activations, seed=0):
    """Dense layers of one shape, whose kernels differ in their names only by a number."""
    rng, g = np.random.default_rng(seed), Builder()
    x = g.input(X.shape)
    for activation in activations:
        x = g(activation, g("MatMul", x, rng.normal(0, 0.2, (32, 32))))
    return g.model(x)


class Linker:
    def __init__(self, folder):
        self.folder, self.cache, self.count = folder, folder / "cache", 0

    def __call__(self, model, machine=HOST, plan="O3", processes=1, is_cached=True):
        """The library's bytes. One for this machine is compared with ONNX Runtime."""
        self.count += 1
        (scratch := self.folder / str(self.count)).mkdir()
        context = context_of(machine, plan)
        context.cache_folder, context.processes = self.cache if is_cached else None, processes
        library, path = build_library(imported(model), context), scratch / "model.so"
        library.link(path, scratch, context.linker)
        if machine == HOST:
            (result,) = TvmLibrary(path, 1, 1, Device(), library).run([X])
            np.testing.assert_allclose(result, reference(model, X)[0], atol=1e-4)
        return path.read_bytes()


@pytest.fixture
def link(tmp_path):
    return Linker(tmp_path)


@pytest.fixture
def made(monkeypatch):
    """Counts the kernels and the runtimes that this process compiles."""
    counts = Counter()

    def count(module, name, kind):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: counts.update([kind]) or original(*args))

    count(tirx, "build", "kernels")
    count(objects, "compile_object", "runtimes")
    return counts


def test_another_model_compiles_only_the_kernels_that_are_new(link, made):
    link(layers("Relu", "Sigmoid"))
    assert made == {"kernels": 2, "runtimes": 1}
    made.clear()
    link(layers("Sigmoid", "Relu", seed=1))
    assert not made
    link(layers("LeakyRelu", "Sigmoid", "Relu"))
    assert made == {"kernels": 1}


def test_the_cache_and_the_processes_change_no_byte(link):
    model = layers("Relu", "Tanh")
    alone = link(model, is_cached=False)
    assert link(model, processes=2) == alone
    assert link(model) == alone


def test_other_settings_get_other_code(link):
    model, plain = layers("Relu"), PassPlan(passes=pass_list("O3"))
    unsimplified = plain.model_copy(update={"disabled": ("tirx.StorageRewrite",)})
    # Without our kernels, only the target tells these two CPUs' functions apart.
    settings = [("x86-64", PassPlan(passes=())), ("core2", PassPlan(passes=()))]
    settings += [("haswell", plain), ("haswell", unsimplified)]
    for cpu, plan in settings:
        before = set(link.cache.glob("*"))
        link(model, Machine(cpu), plan)
        assert set(link.cache.glob("*")) > before, (cpu, plan)


@pytest.mark.parametrize("vm", ["bytecode", "compiled"])
def test_the_virtual_machine_finds_its_kernels(link, vm):
    link(layers("Relu", "Tanh"), plan=PassPlan(passes=pass_list("O3"), vm=vm))


def test_a_damaged_entry_is_made_again(link):
    whole = link(layers("Relu"))
    for number, entry in enumerate(sorted(link.cache.iterdir())):
        stored = entry.read_bytes()
        entry.write_bytes(stored[:-100] if number % 2 else stored[:99] + b"fault" + stored[104:])
    assert link(layers("Relu")) == whole


def test_a_worker_gives_its_results_in_order_or_its_error():
    def halve(number):
        if number % 2:
            raise BitsweepError(f"{number} is odd")
        return number // 2

    assert map_in_forks(halve, range(0, 40, 2), 3) == list(range(20))
    with pytest.raises(BitsweepError, match="5 is odd"):
        map_in_forks(halve, [2, 4, 5, 6], 2)
