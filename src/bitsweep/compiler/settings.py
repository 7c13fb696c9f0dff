"""The places in the compiler, and pass lists as written and as resolved. It needs no TVM."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from bitsweep.support.settings import Settings, Several, Whole

PLACES = {
    "start": "the graph is as the importer gave it",
    "select_kernels": "gives operators to our kernels",
    "lower_integers": "makes the kernels that select_kernels made read integers",
    "lower_narrow_floats": "narrows the kernels that lower_integers left in float",
    "fuse_epilogues": "adds steps to kernels whose types are settled",
    "wrap_layouts": "puts a pack before and an unpack after each kernel",
    "cancel_layouts": "removes the packs around kernels that are already fused",
    "choose_kernels": "picks each kernel's tiles for its final layout",
    "use_winograd": "replaces direct kernels once their layouts are known",
    "fuse_layers": "merges kernels whose algorithms are chosen, to keep their tensors in cache",
    "use_tuned_kernels": "overrides the rules' choices with measured ones",
    "emit_kernels": "generates our kernels' TIR",
    "legalize": "gives the other operators TVM's TIR",
    "fold_constants": "evaluates constants, which would hide quantized weights from the kernels",
    "fuse_operators": "joins the TIR functions that remain after folding",
    "schedule_generic": "schedules functions, which can then no longer be fused",
    "allocate": "makes each function's outputs explicit",
    "plan_memory": "reuses the storage of the final functions' outputs",
    "record_workloads": "reports the sizes of the final functions' matrix products",
}
"""In their order, each with what it does."""
FIXED_PLACES = ("start", "wrap_layouts", "choose_kernels", "emit_kernels", "legalize", "allocate")
OPTIONAL_PASSES = tuple(name for name in PLACES if name not in FIXED_PLACES)
Level = Literal["graph", "tir", "kernel"]
Machine = Literal["native", "bytecode", "compiled"]


class SelectArguments(Settings):
    block: Literal[8, 16, 32] = 16
    tensor_cores: bool = True


class IntegerArguments(Settings):
    requantization: Literal["float", "fixed"] = "float"


class FusionArguments(Settings):
    requantize: bool = True


class OwnArguments(Settings):
    select_kernels: SelectArguments = SelectArguments()
    lower_integers: IntegerArguments = IntegerArguments()
    fuse_epilogues: FusionArguments = FusionArguments()


class Extra(Settings):
    """One of TVM's passes, such as relax.FoldConstant, or a user's own, to run `after` a place."""

    name: str
    is_users: bool
    level: Level
    after: str
    args: dict[str, Any] = Field(default_factory=dict)


class PassPlan(Settings):
    """`passes` are our optional ones. `code` changes with the user's files that it names."""

    passes: tuple[str, ...]
    args: OwnArguments = OwnArguments()
    extras: tuple[Extra, ...] = ()
    opt_level: int = 2
    required: tuple[str, ...] = ()
    disabled: tuple[str, ...] = ()
    vm: Machine = "native"
    code: str = ""


class PassEntry(Settings):
    """One of our passes or TVM's by `name`, or a user's own by `_target_`."""

    name: str | None = None
    target: str | None = Field(default=None, alias="_target_")
    args: dict[str, Any] = Field(default_factory=dict)
    level: Literal["graph", "tir", "kernel"] | None = None
    before: str | None = None
    after: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if bool(self.name) == bool(self.target) or (self.before and self.after):
            raise ValueError(
                "give either `name` or `_target_`, and at most one of before and after"
            )
        return self

    @property
    def label(self) -> str:
        return self.name or self.target or ""


class PassList(Settings):
    """Either `passes` in their order, or a `base` list; then some are removed and some added."""

    passes: tuple[PassEntry, ...] | None = None
    base: str | None = None
    remove: Several[str] = ()
    add: tuple[PassEntry, ...] = ()
    opt_level: Annotated[Whole, Field(le=3)] = 2
    required: Several[str] = ()
    disabled: Several[str] = ()
    vm: Machine = "native"

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.passes is None) == (self.base is None):
            raise ValueError("give either `passes` or `base`")
        return self
