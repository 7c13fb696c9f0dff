"""What the kernels need to know of a GPU."""

from dataclasses import dataclass

from bitsweep.targets.gpu_limits import most_shared_bytes
from bitsweep.targets.nvcc import capability_of

_MULTIPROCESSORS = {80: 108, 90: 132}
_USUAL_MULTIPROCESSORS = 64


@dataclass(frozen=True)
class Gpu:
    """Without `tensor_cores`, the kernels leave them alone."""

    name: str
    tensor_cores: bool = True
    lanes: int = 4

    @property
    def has_mma(self) -> bool:
        return self.tensor_cores and capability_of(self.name) >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.tensor_cores and capability_of(self.name) == 90

    @property
    def shared_bytes(self) -> int:
        return most_shared_bytes(self.name)

    @property
    def multiprocessors(self) -> int:
        """Of the architecture's data-centre GPU, which is all that its name tells."""
        return _MULTIPROCESSORS.get(capability_of(self.name), _USUAL_MULTIPROCESSORS)
