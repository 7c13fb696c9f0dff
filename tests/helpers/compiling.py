"""Compiles and runs a test's graph for a chosen instruction set."""

import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import tvm
import yaml
from tvm import relax

from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.emit.build import context_for
from bitsweep.compiler.emit.vm import build, build_library
from bitsweep.compiler.frontend.importer import import_onnx
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph
from bitsweep.compiler.pipeline import plan_kernels
from bitsweep.compiler.settings import PassList
from bitsweep.graph.normal_form import with_batch
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.device import use_threads
from bitsweep.sweep.config.config_files import bundle_root
from bitsweep.sweep.config.pass_lists import resolve_pass_list
from bitsweep.targets.cpu_features import resolve

THREADS = 2
CPUS = {
    "avx512-vnni": "cascadelake",
    "avx512": "skylake-avx512",
    "avx2-vnni": "alderlake",
    "avx2": "haswell",
    "portable": "x86-64",
}


@dataclass(frozen=True)
class Machine:
    """`isa` replaces the instruction set that the CPU implies, for emulating it."""

    cpu: str = "host"
    isa: InstructionSet | None = None
    triple: str | None = None
    cuda: str | None = None
    attributes: tuple[str, ...] = ()


HOST = Machine()


@cache
def bundled_plan(name):
    files = (bundle_root() / "config" / "pass_list").iterdir()
    return resolve_pass_list(
        name, {f.stem: PassList(**yaml.safe_load(f.read_text())) for f in files}
    )


def pass_list(name):
    return bundled_plan(name).passes


def context_of(machine=HOST, passes="tuned"):
    """`passes` is a bundled list's name, the names of our passes, or a plan."""
    plan = bundled_plan(passes) if isinstance(passes, str) else passes
    llvm = resolve(machine.cpu, machine.triple, machine.attributes)
    context = context_for(ProbedTarget(llvm=llvm, threads=THREADS, cuda=machine.cuda), plan)
    if machine.isa:
        context.backend = replace(context.backend, machine=machine.isa)
    return context


def chosen_context(module, machine, passes, choose):
    """`choose` picks from the list of each kernel's choices, in place of the rule."""
    context = context_of(machine, passes)
    if choose:
        values = (value for _, value in Graph(plan_kernels(module, context)).calls())
        context.tuned = {
            call.key: choose(context.backend.choices(call.kernel, ["use_winograd"]))
            for call in filter(None, map(KernelCall.match, values))
        }
    return context


def imported(model, batch=1, loops=True):
    return import_onnx(with_batch(copy.deepcopy(model), batch), loops)


class Compiled:
    def __init__(self, model, machine=HOST, passes="tuned", choose=None, batch=1, ranges=None):
        use_threads(THREADS)
        if ranges:
            module = import_onnx(copy.deepcopy(model), ranges=ranges)
        else:
            module = imported(model, batch, not machine.cuda)
        self.context = context = chosen_context(module, machine, passes, choose)
        if machine.cuda:
            library = build_library(module, context)
            self.executable, self.program = library.executable, library.program
        else:
            self.executable = build(module, context)
        self.operators = context.implementations

    @cached_property
    def _main(self):
        self._machine = relax.VirtualMachine(self.executable, tvm.cpu())
        return self._machine["main"]

    def once(self, *inputs):
        result = self._main(*map(tvm.runtime.tensor, inputs))
        return result.numpy() if hasattr(result, "numpy") else [each.numpy() for each in result]

    def __call__(self, *inputs):
        # A first call leaves other values in the storage that the second one reuses.
        self.once(*(np.full_like(array, 77) for array in inputs))
        return self.once(*inputs)

    @property
    def is_all_integer(self):
        multiplying = [entry for entry in self.operators if entry.multiply_adds]
        return bool(multiplying) and all(entry.is_integer for entry in multiplying)

    def count(self, text):
        return sum(text in f"{e.operator} {e.implementation}" for e in self.operators)
