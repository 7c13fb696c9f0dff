"""What the passes know about one compilation, and what they record about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tvm.target import Target

from bitsweep.compiler.kernels.backends import Cpu, Cuda
from bitsweep.compiler.kernels.cpu.isa import InstructionSet, instruction_set_of
from bitsweep.compiler.kernels.layout import Layout
from bitsweep.compiler.kernels.spec import Choice
from bitsweep.compiler.pass_names import PassPlan
from bitsweep.compiler.segments import Segments


@dataclass(frozen=True)
class Implementation:
    """How one operator, with whatever was fused into it, is computed.

    `arithmetic` is the type of the operands that it multiplies, and `function` its name in the
    library, if it is ours or a user's.
    """

    operator: str
    implementation: str
    reason: str
    multiply_adds: int = 0
    is_integer: bool = False
    arithmetic: str = ""
    function: str = ""


@dataclass(frozen=True)
class Work:
    """What one call of a compiled function does. A multiply-add is two operations.

    `needed_operations` are those of its algorithm, and `peak` names the rate that bounds them.
    `product` is a matrix product's batch, M, N and K; an M of 0 is known only as it runs.
    `arguments` are shapes and types, and `calls` counts those that `main` makes. `repeats` of
    them read the same weights as an earlier one, as the steps of a recurrent layer do.
    """

    implementation: str
    operations: int = 0
    needed_operations: int = 0
    peak: str = "fp32"
    activation_bytes: int = 0
    weight_bytes: int = 0
    product: tuple[int, int, int, int] | None = None
    tensors: str = ""
    arguments: list[tuple[tuple[int, ...], str]] | None = None
    calls: int = 0
    repeats: int = 0


@dataclass
class Context:
    """`passes` names the optional passes to run, and `plan` holds the rest of their list.

    `tuned` maps a kernel's key to its choice, and `schedules` the key of a function that TVM
    lowered to a MetaSchedule trace. `work` is filled in by function name, and so are the `keys`
    of the kernels that call each function, the `layouts` that it writes, and a language model's
    `open_kernels`. `why_no_generation` is for a library that gets no prefill and decode.
    """

    target: Target
    threads: int
    passes: tuple[str, ...]
    tuned: Mapping[str, Choice] = field(default_factory=dict)
    schedules: Mapping[str, str] = field(default_factory=dict)
    work: dict[str, Work] = field(default_factory=dict)
    keys: dict[str, list[str]] = field(default_factory=dict)
    implementations: list[Implementation] = field(default_factory=list)
    plan: PassPlan = field(default_factory=lambda: PassPlan(passes=()))
    segments: Segments | None = None
    open_kernels: dict[str, Any] = field(default_factory=dict)
    pass_seconds: list[tuple[str, str, float]] = field(default_factory=list)
    dump_folder: Path | None = None
    cuda: Cuda | None = None
    layouts: dict[str, list[Layout]] = field(default_factory=dict)
    why_no_generation: str = "bitsweep has them only for GPT-2's architecture"

    def __post_init__(self) -> None:
        self.isa: InstructionSet = instruction_set_of(self.target, self.block)
        if self.is_gpu:
            self.cuda = Cuda()

    @property
    def block(self) -> int:
        return self.plan.args.select_kernels.block

    @property
    def is_gpu(self) -> bool:
        return bool(self.target.kind.name == "cuda")

    @property
    def backend(self) -> Cpu | Cuda:
        return self.cuda or Cpu(self.isa, self.threads)

    def fresh(self) -> Context:
        """The same settings, without what a compilation recorded."""
        return replace(
            self, implementations=[], work={}, keys={}, layouts={}, open_kernels={}, pass_seconds=[]
        )
