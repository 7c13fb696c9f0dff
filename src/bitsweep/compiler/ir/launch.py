"""A GPU kernel that is written as CUDA source, and the TIR function that carries it."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter
from tvm import tirx

ATTRIBUTE = "bitsweep.cuda"


@dataclass(frozen=True)
class CudaKernel:
    """It takes a pointer to each of its function's tensors, declared by `parameters`.

    `types` precede it, with NAME standing for its name. Kernels share equal `helpers`.
    """

    parameters: Sequence[str]
    body: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    blocks_together: int = 1
    types: str = ""
    helpers: Sequence[str] = ()

    @staticmethod
    def of(function: tirx.PrimFunc) -> "CudaKernel | None":
        text = function.attrs.get(ATTRIBUTE)
        return _JSON.validate_json(str(text)) if text else None

    def attached_to(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return function.with_attr(ATTRIBUTE, _JSON.dump_json(self).decode())

    def source(self, name: str) -> str:
        bounds = f"__launch_bounds__({self.threads}, {self.blocks_together})"
        return (
            f'{self.types}extern "C" __global__ void {bounds} {name}('
            f"{', '.join(self.parameters)}) {{\n  {self.body}\n}}\n"
        ).replace("NAME", name)


_JSON = TypeAdapter(CudaKernel)
