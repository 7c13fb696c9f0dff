"""compile.json: how each operator is computed, and what each function of the library does."""

import re
from dataclasses import dataclass
from typing import Literal

from typing_extensions import TypedDict

from bitsweep.results.record import Document, Result

FunctionKind = Literal["kernel", "layout", "generic", "user"]
"""One of our kernels, a change of layout, TVM's own lowering, or a user's code."""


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
    `operators` are the one that it computes and those fused into it. One that `converts` only
    takes a tensor between float and integers. One kernel may fuse several `layers`.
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
    kind: FunctionKind = "kernel"
    operators: tuple[str, ...] = ()
    algorithm: str = ""
    reason: str = ""
    converts: bool = False
    layers: int = 1


def _give_functions_their_facts(document: Document) -> None:
    """Format 1 had them only in its prose."""
    entries = {entry.get("function"): entry for entry in reversed(document["operators"])}
    for name, work in document["functions"].items():
        how = work["implementation"]
        kind = "layout" if how == "layout change" else "generic" if "TVM" in how else "kernel"
        work |= {"kind": kind, "algorithm": how.partition(",")[0]}
        if entry := entries.get(name):
            operators = re.sub(r" \(\w+ to \w+\)$", "", entry["operator"]).split(" + ")
            work |= {"operators": operators, "reason": entry["reason"]}


PassTime = TypedDict("PassTime", {"place": str, "pass": str, "seconds": float})


class Compilation(Result):
    """`integer_share` and `arithmetic` are percentages of the `multiply_adds`."""

    MIGRATIONS = (_give_functions_their_facts,)

    seconds: float
    code_digest: str | None = None
    instruction_set: str
    why_no_generation: str | None = None
    multiply_adds: int
    integer_share: float | None
    arithmetic: dict[str, float]
    operators: list[Implementation]
    functions: dict[str, Work]
    pass_seconds: list[PassTime] = []
