"""Group norm, and instance norm as its case of one channel in each group."""

from dataclasses import dataclass

from tvm.ir import Call, Expr

from bitsweep.compiler.backends.patterns import Pattern, as_image, computed_weights
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import evaluate
from bitsweep.compiler.ir.epilogue import Step
from bitsweep.compiler.ir.graph import Graph, op_name, shape_of, sizes_of
from bitsweep.compiler.ir.kernel import Kernel, Operator


@dataclass(frozen=True)
class GroupNorm(Operator):
    groups: int
    epsilon: float

    def names(self, kernel: Kernel) -> tuple[str, str]:
        return f"group_norm_{kernel.dst.channels}", f"{kernel.dst.height}x{kernel.dst.width}"


def _norm(graph: Graph, call: Call) -> tuple[Call, Expr] | None:
    """The norm and its source. torch writes an instance norm between two reshapes."""
    is_direct = op_name(call) == "nn.group_norm"
    norm = call if is_direct else graph.value(call.args[0])
    if op_name(norm) != "nn.group_norm" or len(shape := shape_of(call) or ()) not in (3, 4):
        return None
    source, groups = norm.args[0], int(norm.attrs.num_groups)
    reshape = graph.value(source)
    whole = (shape_of(reshape.args[0]) or ()) if op_name(reshape) == "reshape" else ()
    is_regrouped = len(whole) in (3, 4) and whole[0] == sizes_of(norm)[0] and not whole[1] % groups
    if is_direct:
        return None if is_regrouped and len(shape) == 3 else (norm, source)
    fits = is_regrouped and whole == shape and groups == sizes_of(norm)[1]
    return (norm, reshape.args[0]) if fits else None


def _build(graph: Graph, call: Call, block: int) -> KernelCall:
    norm, source = _norm(graph, call) or (call, call)
    layout = as_image(call, block)
    gain, shift = (evaluate(graph, constant) for constant in norm.args[1:])
    step = Step.of(
        "affine", *(values.repeat(layout.channels // values.size) for values in (gain, shift))
    )
    op = GroupNorm(int(norm.attrs.num_groups), float(norm.attrs.epsilon))
    return KernelCall(Kernel(op, layout, layout), (source,), None, (step,))


PATTERN = Pattern(
    ("nn.group_norm", "reshape"),
    _build,
    lambda graph, call: computed_weights(graph, (_norm(graph, call) or (call,))[0]),
    when=lambda graph, call: bool(_norm(graph, call)),
)
