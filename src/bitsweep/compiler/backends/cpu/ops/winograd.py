"""Winograd F(2,3) and F(4,3) for 3x3 convolutions of stride 1, in float32 and in exact integers.

F(m,3) makes m x m outputs with (m + 2)**2 multiplications per channel pair instead of 9 m**2.
Its matrices are scaled to whole numbers here, so the result is a known multiple of the true sum.
Transformed 8-bit operands fit in int16, and the sums are right modulo 2**32, which recovers them
exactly while they are narrow enough. Operands of 4 bits stay bytes under F(2,3), and so multiply
twice as fast again.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from bitsweep.compiler.backends.algorithm import Constants, KernelData, Ranked
from bitsweep.compiler.backends.cpu import costs
from bitsweep.compiler.backends.cpu.algorithm import CpuAlgorithm
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import floats, words
from bitsweep.compiler.backends.cpu.microkernels.table import small_bytes
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel
from bitsweep.compiler.backends.cpu.ops.winograd_transforms import TRANSFORMS
from bitsweep.compiler.backends.cpu.ops.winograd_writer import (
    RAISED_BY,
    WinogradChoice,
    WinogradWriter,
    late_blocks,
    late_packing,
    patch_count,
)
from bitsweep.compiler.backends.cpu.writer import Writer
from bitsweep.compiler.ir.kernel import Conv, Kernel

_OUTPUT_MATRIX = np.array([[2, 1, 1, 0], [0, 1, -1, -2]])


def patch_sizes(kernel: Kernel, isa: InstructionSet) -> list[int]:
    """The sizes m for which F(m,3) computes this kernel, exactly if it is an integer one."""
    conv, window = kernel.conv, kernel.conv.window
    if (window.size, window.stride, window.dilation, conv.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return []
    if kernel.is_only_bit_serial:
        return []
    has_groups = conv.weights.storage and conv.weights.storage.group
    is_narrow = kernel.src.block != kernel.block
    if is_narrow or has_groups:
        return []
    if not kernel.is_integer:
        return list(TRANSFORMS)
    if conv.weights.dtype != "int8" or not isa.word_pairs:
        return []
    return [m for m, transform in TRANSFORMS.items() if conv.sums.bits + transform.shift <= 32]


def _raised(taps: np.ndarray, block: int) -> np.ndarray:
    """[block][output of a patch][lane]: what raising the inputs adds to the multiples."""
    through = _OUTPUT_MATRIX @ TRANSFORMS[2].weight_matrix
    added = RAISED_BY * taps.sum(axis=1, dtype=np.int64) @ np.kron(through, through).T
    return np.asarray(added.reshape(-1, block, 4).swapaxes(1, 2).ravel(), np.int32)


class Winograd(CpuAlgorithm[Conv, WinogradChoice]):
    operator = Conv
    choice_type = WinogradChoice
    needs_pass = "use_winograd"
    in_bytes: ClassVar[bool] = False

    def multiplier(self, kernel: Kernel[Conv]) -> VectorMicrokernel:
        return words(self.machine) if kernel.is_integer else floats(self.machine)

    def multiply_adds(self, kernel: Kernel[Conv], choice: WinogradChoice) -> int:
        points = patch_count(kernel, choice.patch) * (choice.patch + 2) ** 2
        return points * kernel.src.channels * kernel.dst.channels

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[WinogradChoice]]:
        for patch in patch_sizes(kernel, self.machine):
            yield from self._with_patch(kernel, patch)

    def _with_patch(self, kernel: Kernel[Conv], patch: int) -> Iterator[Ranked[WinogradChoice]]:
        isa, threads = self.machine, self.threads
        ukernel, total = self.multiplier(kernel), patch_count(kernel, patch)
        inputs, outputs = kernel.src.blocks * kernel.block, kernel.dst.blocks * kernel.block
        points, itemsize = (patch + 2) ** 2, 4 // ukernel.depth
        operand_lanes = ukernel.lanes * ukernel.depth
        for pixels, blocks in costs.register_tiles(kernel, isa, ukernel):
            if pixels > total:
                continue
            panels = kernel.dst.blocks // blocks
            splits = {1, max(n for n in range(1, threads + 1) if panels % n == 0)}
            sizes = {pixels * tiles for tiles in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)}
            counts = {-(-total // size) for size in sizes}
            for chunks in sorted(counts | {min(costs.round_up(n, threads), total) for n in counts}):
                patches = -(-total // chunks)
                slots = costs.round_up(patches, pixels)
                if patches > max(sizes) or (chunks - 1) * patches >= total:
                    continue
                steps = chunks * slots // pixels * panels * points * inputs / ukernel.depth
                input_bytes = points * slots * inputs * itemsize
                multiply = steps * costs.step_time(kernel, ukernel, pixels, blocks)
                spilled = max(input_bytes - 2 * costs.CACHE_BYTES_PER_LANE * isa.lanes, 0)
                multiply += costs.SPILLED_BYTE * chunks * panels * spilled
                finish = (
                    chunks * patches * points * outputs / ukernel.lanes * costs.OUTPUT_TRANSFORM
                )
                for parts in splits:
                    vectors = points * inputs / min(operand_lanes, 2 * ukernel.lanes)
                    prepare = chunks * parts * slots * vectors * costs.INPUT_TRANSFORM
                    time = (multiply + finish + prepare) * costs.imbalance(chunks * parts, threads)
                    choice = WinogradChoice(self.name, pixels, blocks, chunks, patch, parts)
                    transformed = points * inputs * outputs
                    # Between two runs of late weights, the sums are stored and loaded again.
                    run = late_blocks(kernel, choice, ukernel) * kernel.block / ukernel.depth
                    transforming = chunks * transformed / operand_lanes * costs.WEIGHT_TRANSFORM
                    late = transforming + (costs.LATE_WEIGHTS + 2 / run) * multiply
                    raw_bytes = kernel.weight_bytes
                    yield (
                        costs.overlapped(time + late, raw_bytes),
                        replace(choice, late_weights=True),
                    )
                    if (
                        blocks == 1
                        and costs.ROW_TRANSFORM <= pixels * (patch + 2) <= isa.registers - 8
                    ):
                        rows = (
                            chunks
                            * slots
                            // pixels
                            * (patch + 2)
                            * inputs
                            * outputs
                            / operand_lanes
                        )
                        fused = rows * (pixels * (patch + 2) * ukernel.cost + costs.ROW_TRANSFORM)
                        fused = (fused + finish + prepare) * costs.imbalance(
                            chunks * parts, threads
                        )
                        in_registers = replace(choice, late_weights=True, in_registers=True)
                        yield costs.overlapped(fused, raw_bytes), in_registers
                    if not kernel.is_integer and not kernel.conv.weights.storage:
                        reads = chunks if 4 * transformed > costs.SHARED_CACHE_BYTES else 1
                        time += costs.SHARED_BYTE * chunks * transformed
                        yield costs.overlapped(time, 4 * transformed * reads), choice

    def constants(
        self, kernel: Kernel[Conv], choice: WinogradChoice, data: KernelData
    ) -> Constants:
        """[panel][point][input][output] if transformed, else [panel][step][vector][tap][lane]."""
        (weights,) = data.weights
        ukernel, width = self.multiplier(kernel), choice.blocks * kernel.block
        outputs, inputs = weights.shape[:2]
        padding = (0, -outputs % kernel.block), (0, -inputs % kernel.block), (0, 0)
        taps = np.pad(weights.reshape(outputs, inputs, 9), padding)
        if choice.late_weights:
            shape = (
                -1,
                width // ukernel.lanes,
                ukernel.lanes,
                taps.shape[1] // ukernel.depth,
                ukernel.depth,
                9,
            )
            ordered = taps.reshape(shape).transpose(0, 3, 1, 5, 2, 4).ravel()
            packing = late_packing(kernel, choice, ukernel)
            stored = packing.encode(ordered, weights, None) if packing else {"weights": ordered}
            if self.in_bytes:
                stored["raised"] = _raised(taps, kernel.block)
            return stored
        matrix = TRANSFORMS[choice.patch].weight_matrix
        points = taps.reshape(-1, 9) @ np.kron(matrix, matrix).T.astype(np.float32)
        panels = points.reshape(-1, width, taps.shape[1], points.shape[1])
        return {"weights": panels.swapaxes(1, 3).ravel()}

    def emit(self, writer: Writer, kernel: Kernel[Conv], choice: WinogradChoice) -> None:
        WinogradWriter(writer, kernel, choice, self.multiplier(kernel), self.in_bytes).emit()


class ByteWinograd(Winograd):
    """F(2,3) on operands so small that their transforms are still bytes."""

    in_bytes = True

    def multiplier(self, kernel: Kernel[Conv]) -> VectorMicrokernel:
        return small_bytes(self.machine)

    def choices(self, kernel: Kernel[Conv]) -> Iterator[Ranked[WinogradChoice]]:
        if (
            kernel.op.sums.has_small_factors
            and self.machine.byte_pairs
            and 2 in patch_sizes(kernel, self.machine)
        ):
            yield from self._with_patch(kernel, 2)
