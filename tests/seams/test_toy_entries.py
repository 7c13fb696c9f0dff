"""A model with two entries and a state, which no backend knows of."""

import numpy as np
import pytest
import tvm
from tvm import relax, te

from bitsweep.compiler.emit.vm import build_library
from bitsweep.program.entries import with_states
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.cuda.session import Session
from bitsweep.runtimes.device import Device
from helpers.compiling import HOST, Machine, context_of
from helpers.cuda import target, without_nvcc  # noqa: F401

ROW = relax.TensorType([1, 32], "float32")
WEIGHTS = np.random.default_rng(0).integers(-4, 5, (32, 32)).astype(np.float32)


def accumulator():
    """`absorb` adds x @ W to the total, and `main` gives (x + total) @ W."""
    builder, weights = relax.BlockBuilder(), relax.const(WEIGHTS)
    source = te.placeholder(ROW.shape.values, "float32")
    store = te.create_prim_func([source, te.compute(source.shape, lambda i, j: source[i, j])])
    store = builder.add_func(store.without_attr("global_symbol"), "store")

    def main(x, total):
        return relax.op.matmul(x + total, weights)

    def absorb(x, total):
        summed = builder.emit(relax.op.matmul(x, weights) + total)
        return relax.op.call_tir_inplace(store, [summed, total], 1, ROW)

    for entry in (main, absorb):
        parameters = [relax.Var("x", ROW), relax.Var("total", ROW)]
        with builder.function(entry.__name__, parameters):
            with builder.dataflow():
                result = builder.emit_output(entry(*parameters))
            builder.emit_func_output(result)
    module = builder.get()
    for name in ("main", "absorb"):
        module[name] = with_states(module[name], "total")
    return module


@pytest.mark.usefixtures("without_nvcc")
@pytest.mark.parametrize("machine", [HOST, Machine(cuda="sm_90")], ids=["cpu", "cuda"])
def test_the_entries_share_their_weights_and_each_state_keeps_its_own_total(tmp_path, machine):
    library = build_library(accumulator(), context_of(machine, "O3"))
    program = library.program
    assert list(program.entries) == ["main", "absorb"] and list(program.states) == ["total"]
    assert program.weights_bytes < 2 * WEIGHTS.nbytes
    library.link(tmp_path / "model.so", tmp_path, "g++")
    loaded = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    if machine.cuda:
        Session(loaded, program, Device(ProbedTarget(**target())))

    rows = np.random.default_rng(1).integers(-4, 5, (4, 1, 32)).astype(np.float32)
    first, second = (loaded["new_total"]().copyfrom(np.zeros((1, 32), "float32")) for _ in range(2))
    for row, total in zip(rows, (first, second, first), strict=False):
        loaded["absorb"](tvm.runtime.tensor(row), total)
    for total, absorbed in ((first, rows[0] + rows[2]), (second, rows[1])):
        result = loaded["main"](tvm.runtime.tensor(rows[3]), total).numpy()
        np.testing.assert_array_equal(result, (rows[3] + absorbed @ WEIGHTS) @ WEIGHTS)


def test_what_tvm_lowers_is_recorded_in_every_entry_and_only_mains_work_is_counted():
    build_library(accumulator(), context := context_of(passes="O0"))
    products = [x.multiply_adds for x in context.implementations if x.operator.startswith("matmul")]
    assert products == [32 * 32, 0]
    store = context.work["store"]
    assert store.tensors == "float32[1, 32], float32[1, 32]" and store.reason and not store.calls


def test_two_entries_must_agree_on_a_states_type():
    module = accumulator()
    total = relax.Var("total", relax.TensorType([2], "float32"))
    other = relax.Function([total], total).with_attr("global_symbol", "other")
    module["other"] = with_states(other, "total")
    with pytest.raises(TypeError, match="other gives the state total a type of its own"):
        build_library(module, context_of(passes="O0"))
