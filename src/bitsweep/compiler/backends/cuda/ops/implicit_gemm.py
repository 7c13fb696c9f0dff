"""Convolution and dense layers as a matrix product: with mma, or thread by thread."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from tvm.ir import Call

from bitsweep.compiler.backends.algorithm import Constants, KernelData, Multiplier, Ranked
from bitsweep.compiler.backends.cuda.algorithm import CudaAlgorithm
from bitsweep.compiler.backends.cuda.gpu import Gpu
from bitsweep.compiler.backends.cuda.ops.gemv import Gemv
from bitsweep.compiler.backends.cuda.ops.weights import (
    FRAGMENT,
    STEP_BYTES,
    Weights,
    arranged_weights,
    scalar_arithmetic,
    tensor_core_arithmetic,
)
from bitsweep.compiler.backends.cuda.writer import QUAD, CudaWriter, listed
from bitsweep.compiler.backends.patterns import CONVOLUTION, DENSE, computed_weights
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.graph import Graph, sizes_of
from bitsweep.compiler.ir.kernel import Choice, Conv, Kernel
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.program.sizes import divided_up, product_of

TEMPLATE = "implicit_gemm.cuh"
_CORES = {"gemm": "bs::kScalar", "mma": "bs::kWarp"}
_WARP_TILES = {
    "gemm": ((1, 1), (1, 2), (2, 2), (2, 4)),
    "mma": ((1, 1), (1, 2), (2, 2), (2, 4), (4, 2), (4, 4)),
}
_WARPS = ((1, 4), (2, 2), (4, 1), (4, 2))
_SLOTS = (2, 3, 4, 6)
_REGISTERS = 2**16
_SPARE_REGISTERS = {"gemm": 100, "mma": 80}
"""What a thread needs beside its sums."""
_LATER_SHARED_BYTES = 99 * 1024
"""What every later GPU has for a block, when it compiles the PTX."""

# The cost model, in clocks of one multiprocessor. They are estimates for an H100, and not measured.
_FRAGMENT_CLOCKS = {"gemm": 20.0, "mma": 3.5}
"""For one step of a fragment."""
_COPIED_BYTES = 40.0
"""In one clock, into shared memory."""
_MEMORY_CLOCKS, _STAGE_CLOCKS, _TILE_CLOCKS, _FINISH_CLOCKS = 700.0, 150.0, 1500.0, 40.0


@dataclass(frozen=True)
class GemmChoice(Choice):
    """A block is a grid of warps, and each warp makes a grid of fragments of 16 by 16.

    Pixels run down, and channels across. Shared memory holds so many `stages` of the tiles.
    """

    fragments_down: int
    fragments_across: int
    warps_down: int
    warps_across: int
    stages: int

    @property
    def rows(self) -> int:
        return FRAGMENT * self.fragments_down * self.warps_down

    @property
    def columns(self) -> int:
        return FRAGMENT * self.fragments_across * self.warps_across

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def details(self) -> list[str]:
        warps = f"{self.warps_down}x{self.warps_across} warps"
        return [f"tile {self.rows}x{self.columns}", warps, f"{self.stages} stages"]


@dataclass(frozen=True)
class _Tiling:
    kernel: Kernel
    choice: GemmChoice
    gpu: Gpu

    @property
    def panels(self) -> int:
        return -(-Weights(self.kernel).outputs // self.choice.columns)

    @property
    def count(self) -> int:
        return -(-self.kernel.dst.pixels // self.choice.rows) * self.panels

    @property
    def stage_bytes(self) -> int:
        lines = self.choice.rows + self.choice.columns + 1
        return Weights(self.kernel).steps_in_stage * STEP_BYTES * lines

    @property
    def shared_bytes(self) -> int:
        return self.choice.stages * self.stage_bytes

    @property
    def together(self) -> int:
        """The blocks that one multiprocessor can hold."""
        sums = 8 * self.choice.fragments_down * self.choice.fragments_across
        registers = self.choice.threads * (sums + _SPARE_REGISTERS[self.choice.algorithm])
        by_memory = (self.gpu.shared_bytes + 1024) // (self.shared_bytes + 1024)
        return max(min(_REGISTERS // registers, by_memory, 1024 // self.choice.threads), 1)

    @property
    def is_possible(self) -> bool:
        stored = Weights(self.kernel)
        are_copies_even = (
            self.choice.rows // FRAGMENT * stored.steps_in_stage * 32 % self.choice.threads == 0
        )
        is_needed = self.choice.columns < 2 * stored.outputs or self.choice.fragments_across == 1
        fits = self.shared_bytes <= min(self.gpu.shared_bytes, _LATER_SHARED_BYTES)
        return are_copies_even and is_needed and fits

    @property
    def clocks(self) -> float:
        """The busiest multiprocessor's: for all its work, or for its tiles one after another."""
        stored, choice = Weights(self.kernel), self.choice
        fragments = self.choice.rows * self.choice.columns / FRAGMENT**2
        multiplying = stored.steps_in_stage * fragments * _FRAGMENT_CLOCKS[choice.algorithm]
        stage = max(multiplying, self.stage_bytes / _COPIED_BYTES)
        work = stored.stages * stage + fragments * _FINISH_CLOCKS
        waiting = max(stage + _STAGE_CLOCKS, _MEMORY_CLOCKS / max(choice.stages - 1, 1))
        alone = _TILE_CLOCKS + stored.stages * waiting + fragments * _FINISH_CLOCKS
        tiles = -(-self.count // self.gpu.multiprocessors)
        return max(tiles * work, -(-tiles // self.together) * alone) + 0.1 * (tiles * work + alone)


def _algorithm_for(kernel: Kernel, gpu: Gpu) -> str:
    return "mma" if gpu.has_mma and Weights(kernel).source_type != "float32" else "gemm"


def _convolution(graph: Graph, call: Call, block: int) -> KernelCall:
    """A source with very few channels gets a whole quad, as copies take at least four bytes."""
    built = CONVOLUTION.build(graph, call, block)
    src = replace(built.kernel.src, block=max(built.kernel.src.block, QUAD))
    return replace(built, kernel=replace(built.kernel, src=src))


def _refusal(graph: Graph, call: Call) -> str | None:
    groups = int(call.attrs.groups)
    if groups > 1 and not groups == sizes_of(call)[1] == sizes_of(call.args[0])[1]:
        return "bitsweep has no CUDA kernel for groups of several channels"
    return computed_weights(graph, call)


class ImplicitGemm(CudaAlgorithm[Conv, GemmChoice]):
    """Its name is that of the cores that it multiplies on."""

    operator = Conv
    choice_type = GemmChoice
    patterns = replace(CONVOLUTION, build=_convolution, refusal=_refusal), DENSE

    def multiplier(self, kernel: Kernel[Conv]) -> Multiplier:
        return scalar_arithmetic(kernel) if self.name == "gemm" else tensor_core_arithmetic(kernel)

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[GemmChoice]]:
        name = self.name
        if kernel.op.groups > 1 or _algorithm_for(kernel, self.machine) != name:
            return
        slots = sorted({min(count, Weights(kernel).stages) for count in _SLOTS})
        sizes = product(_WARP_TILES[name], _WARPS, slots)
        for fragments, warps, stages in sizes:
            choice = GemmChoice(name, *fragments, *warps, stages)
            if (tiling := _Tiling(kernel, choice, self.machine)).is_possible:
                yield tiling.clocks, choice

    def constants(self, kernel: Kernel[Conv], choice: GemmChoice, data: KernelData) -> Constants:
        return arranged_weights(kernel, data)

    def for_one_row(self) -> Gemv:
        return Gemv("GEMV", self.machine, self.threads, self.block)

    def emit(self, writer: CudaWriter, kernel: Kernel[Conv], choice: GemmChoice) -> None:
        tiling, stored = _Tiling(kernel, choice, self.machine), Weights(kernel)
        warps = choice.warps_down, choice.warps_across
        fragments = choice.fragments_down, choice.fragments_across
        sizes = *warps, *fragments, stored.steps_in_stage, choice.stages
        template = f"bs::ImplicitGemm<{listed('K', _CORES[choice.algorithm], *sizes)}>"
        pixels = product_of(writer.batch.size, kernel.dst.height * kernel.dst.width)
        launched = CudaKernel(
            (),
            f"{template}{{k}}.run_tile();",
            product_of(divided_up(pixels, choice.rows), tiling.panels),
            choice.threads,
            tiling.shared_bytes,
            tiling.together,
        )
        writer.launch(launched, stored.members(writer))
