"""What CUDA's algorithms on blocked tensors share: the function that carries their source."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from bitsweep.compiler.backends.algorithm import (
    AnyChoice,
    BlockedAlgorithm,
    Constants,
    Ranked,
    Signature,
)
from bitsweep.compiler.backends.cuda.gpu import Gpu
from bitsweep.compiler.backends.cuda.writer import CudaWriter, aligned_parameters
from bitsweep.compiler.ir.epilogue import Program
from bitsweep.compiler.ir.kernel import AnyOperator, Choice, Kernel
from bitsweep.compiler.ir.launch import CudaKernel


class CudaAlgorithm(BlockedAlgorithm[Gpu, AnyOperator, AnyChoice]):
    @abstractmethod
    def emit(self, writer: CudaWriter, kernel: Kernel[AnyOperator], choice: AnyChoice) -> None:
        """Gives `writer.launch` the call of its template."""

    def for_one_row(self) -> "CudaAlgorithm | None":
        """The algorithm, with the same constants, for a dynamic batch that an entry fixes at 1."""
        return None

    def function(self, signature: Signature, choice: AnyChoice) -> tirx.PrimFunc:
        writer = CudaWriter(signature)
        self.emit(writer, signature.kernel, choice)
        single = self.for_one_row() if signature.kernel.is_open else None
        row = signature.kernel.with_batch(1) if single else signature.kernel
        if not (single and (options := list(single.choices(row)))):
            return writer.function
        _, row_choice = min(options, key=lambda option: option[0])
        for_one_row = CudaKernel.of(single.function(replace(signature, kernel=row), row_choice))
        general = CudaKernel.of(writer.function)
        assert general
        return replace(general, for_one_row=for_one_row).attached_to(writer.function)

    def epilogue_constants(
        self, kernel: Kernel[AnyOperator], program: Program, parameters: np.ndarray
    ) -> Constants:
        return {"parameters": aligned_parameters(kernel, program, parameters)}


class FixedAlgorithm(CudaAlgorithm[AnyOperator, Choice]):
    """One that has nothing to choose."""

    def choices(self, kernel: Kernel[AnyOperator]) -> Iterator[Ranked[Choice]]:
        yield 1, Choice(self.name)


@dataclass(frozen=True)
class Warps(Choice):
    """So many `warps` share one reduction."""

    warps: int

    def details(self) -> list[str]:
        return ["1 warp" if self.warps == 1 else f"{self.warps} warps"]
