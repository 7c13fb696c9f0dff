"""What a file under config/target/ may say."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from bitsweep.support.settings import Count, Seconds, Settings, Whole
from bitsweep.targets.hardware import architecture_of


class Rpc(Settings):
    """A TVM RPC server or, with a `key`, a tracker. `patience` is the seconds to wait for it."""

    host: str
    port: Annotated[Count, Field(le=65535)] = 9090
    key: str | None = None
    patience: Seconds = 60

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" + (f" (key {self.key})" if self.key else "")


class Placement(Settings):
    """Where a cluster runs the target's jobs."""

    partition: str | None = Field(default=None, pattern=r"^[\w.,@-]+$")
    constraint: str | None = Field(default=None, pattern=r"^[\w.,&|*=()\[\]-]+$")
    gpus: Whole = 0


class Target(Settings):
    """`cpu` is host or an LLVM name, and `cuda` a GPU's architecture or native.

    `threads` replaces the sweep's. `qemu` names the CPU to emulate where the real one is absent.
    So many `streams` run at once, each on the `threads`; `auto` is as many as the cores hold.
    """

    cpu: str
    triple: str | None = Field(default=None, pattern=r"^[\w.]+(-[\w.]+)+$")
    attributes: tuple[Annotated[str, Field(pattern=r"^[+-][\w.-]+$")], ...] = ()
    linker: str | None = None
    threads: Count | None = None
    streams: Count | Literal["auto"] = 1
    cuda: str | None = Field(default=None, pattern=r"^(native|sm_\d+[a-z]?)$")
    rpc: Rpc | None = None
    qemu: str | None = None
    emulated_inputs: Count = 16
    cluster: Placement = Placement()

    @model_validator(mode="after")
    def _is_reached_one_way(self) -> Self:
        if self.qemu and (self.rpc or self.cuda):
            raise ValueError("`qemu` goes with neither `rpc` nor `cuda`")
        if self.qemu and architecture_of(self.triple or "none") != "aarch64":
            raise ValueError("`qemu` needs an aarch64 `triple`, as only that has a TVM runtime")
        if self.streams != 1 and (self.qemu or self.rpc or self.cuda):
            raise ValueError("`streams` goes with none of `rpc`, `cuda` and `qemu`")
        return self

    def threads_and_streams(self, cores: int) -> tuple[int, int]:
        """What is not stated fills the cores."""
        if self.streams == "auto":
            threads = self.threads or 1
            return threads, max(cores // threads, 1)
        return self.threads or max(cores // self.streams, 1), self.streams


Llvm = dict[str, Any]
"""A CPU as TVM's `Target` takes it."""
