"""What CUDA's algorithms on blocked tensors share: the function that carries their source."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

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


class CudaAlgorithm(BlockedAlgorithm[Gpu, AnyOperator, AnyChoice]):
    @abstractmethod
    def emit(self, writer: CudaWriter, kernel: Kernel[AnyOperator], choice: AnyChoice) -> None:
        """Gives `writer.launch` the call of its template."""

    def function(self, signature: Signature, choice: AnyChoice) -> tirx.PrimFunc:
        writer = CudaWriter(signature)
        self.emit(writer, signature.kernel, choice)
        return writer.function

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
