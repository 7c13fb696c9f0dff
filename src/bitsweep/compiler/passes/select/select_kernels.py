"""Replaces the operators that the backend has a pattern for by calls to kernels, still in float."""

from dataclasses import replace
from math import prod

import tvm
from tvm.ir import Call, Expr, Var

from bitsweep.compiler.backends.interface import Backend
from bitsweep.compiler.backends.patterns import Pattern, as_image, as_rows
from bitsweep.compiler.ir.activations import match_activation
from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.constants import is_constant
from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, rewriting_pass, shape_of
from bitsweep.compiler.ir.kernel import ELEMENTWISE, Kernel
from bitsweep.compiler.ir.ranges import form_of

_MOST_ELEMENTS = 2**30


def select_kernels(backend: Backend) -> tvm.transform.Pass:
    def select(graph: Graph, var: Var, call: Call) -> Expr | None:
        pattern = pattern_for(graph, call, backend)
        if isinstance(pattern, str) or (
            pattern is _ACTIVATION and _is_inside_activation(graph, var)
        ):
            return None
        built = pattern.build(graph, call, backend.block)
        if shape_of(call) is None:
            usual = prod(graph.ranges.shape(call) or ()) // prod(built.kernel.dst.shape[1:])
            built = replace(built, kernel=built.kernel.with_batch(usual, is_open=True))
        return built.build(call.ty)

    return rewriting_pass("SelectKernels", select)


def pattern_for(graph: Graph, call: Call, backend: Backend) -> Pattern | str:
    """The pattern that takes this call, or why none does."""
    candidates = [option for option in backend.patterns if op_name(call) in option.operators]
    fitting = (option for option in (*candidates, _ACTIVATION) if option.when(graph, call))
    pattern = next(fitting, None)
    if not pattern:
        return f"bitsweep has no {backend.kernel_noun} for this operator"
    sources = pattern.sources(graph, call)
    shapes = [graph.ranges.shape(value, "high") or (0,) for value in (*sources, call)]
    if any(0 in shape for shape in shapes):
        return "its shape is empty or not fixed"
    first = {"images": 1, "rows": -1, None: 0}[pattern.opens(call)]
    if any(size < 0 for value in (*sources, call) for size in (form_of(value) or ())[first:]):
        return f"its {backend.kernel_noun} needs a size to be fixed that is open"
    if {dtype_of(value) for value in (*sources, call)} != {"float32"}:
        return "its tensors are not float32"
    if any(is_constant(graph, source) for source in sources):
        return "its input is a constant"
    if max(_padded_size(shape, backend.block) for shape in shapes) > _MOST_ELEMENTS:
        return "its tensors are too large for 32-bit offsets"
    return pattern.refusal(graph, call) or pattern


def _padded_size(shape: tuple[int, ...], block: int) -> int:
    """With either of the axes that can hold the channels rounded up to a block."""
    return max(prod(shape) // size * (size + block) for size in (*shape[1:2], shape[-1]))


def _is_inside_activation(graph: Graph, var: Var) -> bool:
    """As a sigmoid is in SiLU."""
    readers = (graph.value(reader) for reader in graph.readers(var))
    matches = (match_activation(graph, call) for call in readers if op_name(call) == "multiply")
    return graph.has_one_reader(var) and any(m and not m[0].same_as(var) for m in matches)


def _is_image(call: Call) -> bool:
    return call.ty.ndim == 4 and min((form_of(call) or ())[1:]) > 0


def _activation(graph: Graph, call: Call, block: int) -> KernelCall:
    source, step = match_activation(graph, call) or (call, None)
    layout, axis = (as_image(call, block), 1) if _is_image(call) else as_rows(call, block)
    return KernelCall(
        Kernel(ELEMENTWISE, layout, layout), (source,), None, (step,) if step else (), axis
    )


_ACTIVATION = Pattern(
    (),
    _activation,
    when=lambda graph, call: bool(form_of(call) and match_activation(graph, call)),
    sources=lambda graph, call: (match_activation(graph, call) or call.args)[:1],
    opens=lambda call: "images" if _is_image(call) else "rows",
)
"""An activation function is known by its values, whichever operator ends it."""
