"""Where a target's code runs, as its probe found."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from bitsweep.errors import BitsweepError
from bitsweep.files import read_result
from bitsweep.hardware import architecture_of, describe_hardware, why_not_runnable
from bitsweep.settings import Rpc

_IDENTITY = ("cpu_id", "vector_features")


class Place(BaseModel):
    """`absent` says why nothing can run, and `qemu` is set only where it is needed.

    `hardware` is the machine that probed, and `device` the one that runs the code.
    """

    model_config = ConfigDict(frozen=True)

    llvm: dict[str, Any] = {}
    threads: int = 1
    cpu_flags: tuple[str, ...] = ()
    cuda: str | None = None
    linker: str = "g++"
    rpc: Rpc | None = None
    qemu: str | None = None
    emulated_inputs: int | None = None
    absent: str | None = None
    hardware: dict[str, Any] | None = None
    device: dict[str, Any] | None = None

    @staticmethod
    def read(path: Path) -> Place:
        return Place.model_validate(read_result(path))

    @property
    def is_this_cpu(self) -> bool:
        return not (self.cuda or self.rpc or self.qemu)

    def why_not_native(self) -> str | None:
        wanted = architecture_of(self.llvm.get("mtriple"))
        if wanted != architecture_of():
            return f"this machine is {architecture_of()}, not {wanted}"
        return why_not_runnable(self.cpu_flags)

    def why_not_runnable(self) -> str | None:
        if self.absent or self.rpc or self.qemu:
            return self.absent
        if reason := self.why_not_native():
            self._require_probed_machine()
        return reason

    def not_timed(self) -> dict[str, str] | None:
        """The status and reason of a result without times, if there can be none."""
        if reason := self.why_not_runnable():
            return {"status": "compiled", "reason": reason}
        if self.qemu:
            return {"status": "emulated", "reason": "it ran under QEMU, whose times mean nothing"}
        if not self.rpc:
            self._require_probed_machine()
        return None

    def _require_probed_machine(self) -> None:
        if self.hardware:
            require_same_cpu(self.hardware, describe_hardware())


def require_same_cpu(probed: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    if any(probed[key] != found[key] for key in _IDENTITY):
        raise BitsweepError(
            f"The target was probed on {probed['cpu']} ({probed['cpu_id']}), but this job ran on "
            f"{found['cpu']} ({found['cpu_id']}). Give the target a cluster.constraint that picks "
            "one kind of node, or delete its file under results/targets/ to probe again."
        )
