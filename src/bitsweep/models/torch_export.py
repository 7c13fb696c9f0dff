"""From a torch module to ONNX."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import onnx_ir as ir
import torch
import torch.fx.config
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from bitsweep.graph.external import load_model
from bitsweep.graph.normal_form import OPSET
from bitsweep.models.guards import Axes, Guards, Traces
from bitsweep.models.size_search import Batched, Sizes, SizeSpace
from bitsweep.results.model import BATCH_AXIS
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line, log


class Flattened(torch.nn.Module):
    """Gives a module's tensors as a tuple, however it nests them."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(filter(torch.is_tensor, pytree.tree_leaves(self.module(*tensors))))


def run_module(module: torch.nn.Module, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    with _running(inputs), torch.no_grad():
        return [output.numpy() for output in Flattened(module)(*map(torch.tensor, inputs))]


@contextmanager
def _running(inputs: Sequence[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
        raise BitsweepError(
            f"The module does not run on {shapes}: {last_line(error).rstrip('.')}. Give the right "
            "`inputs` in the model's file, the right `shapes`, or an .npz of valid inputs."
        ) from error


def to_onnx(
    module: torch.nn.Module,
    examples: tuple[torch.Tensor, ...],
    inputs: Sequence[str],
    outputs: Sequence[str],
    dynamic_axes: Any,
    scratch: Path,
) -> tuple[onnx.ModelProto, Any]:
    """Gives the graph and torch's traced program.

    The weights are left in `scratch`, so that the rewrites that follow do not copy them.
    """
    # The Python stack of each node is slow to record, and names this machine's paths.
    with patch.object(torch.fx.config, "do_not_emit_stack_traces", True):
        program: Any = torch.onnx.export(
            module.eval(),
            examples,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=OPSET,
            dynamic_shapes=dynamic_axes,
            optimize=False,
            verbose=False,
        )
    _fold_transposes(program.model.graph)
    ir.save(program.model, path := scratch / "model.onnx", external_data="weights")
    return load_model(path, mapped=True), program.exported_program


def _fold_transposes(graph: ir.Graph) -> None:
    """As the weights are written, one by one, so that they never need to be in memory."""
    for node in list(graph):
        is_inner = node.op_type == "Transpose" and not node.outputs[0].is_graph_output()
        source = node.inputs[0] if is_inner else None
        if source and source.is_initializer() and (tensor := source.const_value):
            order, result = node.attributes.get_ints("perm"), node.outputs[0]
            folded = ir.val(result.name, const_value=_transposed(tensor, order, result.name))
            result.replace_all_uses_with(folded)
            graph.remove(node, safe=True)
            graph.register_initializer(folded)
            if not (source.uses() or source.is_graph_output()):
                del graph.initializers[source.name or ""]


def _transposed(tensor: Any, order: Sequence[int] | None, name: str | None) -> ir.LazyTensor:
    view = tensor.numpy().transpose(order)
    # NumPy writes a view to a file ten times slower than it copies it.
    return ir.LazyTensor(
        lambda: ir.Tensor(view.copy()), tensor.dtype, ir.Shape(view.shape), name=name
    )


def export_module(
    module: torch.nn.Module,
    inputs: Sequence[str],
    space: SizeSpace,
    data: Batched,
    has_batch: bool,
    scratch: Path,
) -> tuple[onnx.ModelProto, Traces]:
    """It is traced on `data`. The batch is dynamic, unless the module works only with that one."""

    def examples(sizes: Sizes) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.tensor, space.inputs_at(data, space.optimal | sizes)))

    def export(sizes: Sizes, axes: Axes) -> tuple[onnx.ModelProto, Traces]:
        def trace(other: Sizes) -> Guards | None:
            return _guards_at(flattened, examples(other), axes)

        dynamic_axes = (_marked(axes, torch.export.Dim.DYNAMIC),) if any(axes) else None
        graph, program = to_onnx(flattened, examples(sizes), inputs, names, dynamic_axes, scratch)
        return graph, Traces([Guards(program, axes)], trace)

    flattened, optimal = Flattened(module), examples({})
    with _running(optimal), torch.no_grad():
        outputs = module(*optimal)
    names = _output_names(outputs)
    try:
        if has_batch:
            # A batch of one would be taken for a constant.
            batch = max(2, space.optimal.get(BATCH_AXIS, 0))
            axes = [
                {0: BATCH_AXIS, **dynamic_axes} if len(tensor) == len(optimal[0]) else dynamic_axes
                for tensor, dynamic_axes in zip(optimal, space.axes, strict=True)
            ]
            return export({BATCH_AXIS: batch}, axes)
    except torch.onnx.OnnxExporterError:
        log.info("the module cannot be exported with a dynamic batch", exc_info=True)
    try:
        return export({}, space.axes)
    except torch.onnx.OnnxExporterError as error:
        log.info("nor with a fixed one", exc_info=True)
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise BitsweepError(f"torch cannot export the module: {cause}") from error


def _marked(axes: Axes, mark: Any) -> tuple[dict[int, Any], ...]:
    return tuple(dict.fromkeys(dynamic_axes, mark) for dynamic_axes in axes)


def _guards_at(module: torch.nn.Module, examples: tuple[Any, ...], axes: Axes) -> Guards | None:
    try:
        # As the ONNX exporter does, so that a size of one is not taken for a constant.
        with symbolic_config.patch(backed_size_oblivious=True):
            dynamic_axes = (_marked(axes, torch.export.Dim.AUTO),)
            return Guards(torch.export.export(module, examples, dynamic_shapes=dynamic_axes), axes)
    except Exception:  # noqa: BLE001 (torch raises many kinds, and so may the module)
        log.info("the module cannot be traced at these sizes", exc_info=True)
        return None


def _output_names(outputs: Any) -> list[str]:
    tensors = list(filter(torch.is_tensor, pytree.tree_leaves(outputs)))
    if not tensors:
        raise BitsweepError(
            f"The module gives {type(outputs).__name__}, which holds no tensor. Return a tensor "
            "from `forward`, or a tuple or dict of them."
        )
    if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
        raise BitsweepError("The module gives bfloat16. Return `.float()` of it from `forward`.")
    if isinstance(outputs, Mapping) and all(map(torch.is_tensor, outputs.values())):
        return list(map(str, outputs))
    return ["logits"] if len(tensors) == 1 else [f"output{index}" for index in range(len(tensors))]
