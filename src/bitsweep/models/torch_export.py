"""From a torch module to ONNX."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from bitsweep.graph import external
from bitsweep.graph.normal_form import OPSET
from bitsweep.models.settings import Input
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
    with torch.no_grad():
        return [each.numpy() for each in Flattened(module)(*map(torch.from_numpy, inputs))]


def to_onnx(
    module: torch.nn.Module,
    examples: tuple[torch.Tensor, ...],
    inputs: Sequence[str],
    outputs: Sequence[str],
    open_axes: Any,
    scratch: Path,
) -> onnx.ModelProto:
    """A large model's weights are left in a file in `scratch`."""
    program: Any = torch.onnx.export(
        module.eval(),
        examples,
        input_names=list(inputs),
        output_names=list(outputs),
        opset_version=OPSET,
        dynamic_shapes=open_axes,
        optimize=False,
        verbose=False,
    )
    graph = program.model.graph
    if (
        sum(each.const_value.nbytes for each in graph.initializers.values())
        <= external.MOST_INLINE_BYTES
    ):
        return program.model_proto
    _fold_transposes(graph)
    ir.save(program.model, path := scratch / "model.onnx", external_data="weights")
    return external.load_model(path)


def _fold_transposes(graph: ir.Graph) -> None:
    """As the weights are written, one by one: nothing is folded into those on disk later."""
    for node in list(graph):
        source = node.inputs[0] if node.op_type == "Transpose" else None
        if source and source.is_initializer() and (tensor := source.const_value):
            order, result = node.attributes.get_ints("perm"), node.outputs[0]
            view = tensor.numpy().transpose(order)
            folded = ir.val(result.name, const_value=ir.Tensor(view, name=result.name))
            result.replace_all_uses_with(folded)
            graph.remove(node, safe=True)
            graph.register_initializer(folded)
            if not source.uses():
                del graph.initializers[source.name or ""]


def export_module(
    module: torch.nn.Module,
    inputs: Mapping[str, Input],
    data: Callable[[int], Sequence[np.ndarray]] | None = None,
    ranged: Mapping[str, Collection[int]] = MappingProxyType({}),
    scratch: Path = Path(),
) -> onnx.ModelProto:
    """The batch is left open, unless the module only works with the one that `inputs` give.

    `data` gives a batch of a size to trace it on. Without that, it is traced on ones. The `ranged`
    axes of each input stay open too.
    """

    def examples(batch: int | None) -> tuple[torch.Tensor, ...]:
        if data:
            return tuple(map(torch.tensor, data(batch or next(iter(inputs.values())).shape[0])))
        return tuple(
            torch.ones(batch or each.shape[0], *each.shape[1:], dtype=getattr(torch, each.dtype))
            for each in inputs.values()
        )

    def export(batch: int | None, open_axes: Any) -> onnx.ModelProto:
        return to_onnx(Flattened(module), examples(batch), list(inputs), names, open_axes, scratch)

    def open_axes(*more: int) -> Any:
        axes = ([*more, *ranged.get(name, ())] for name in inputs)
        return (tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes),)

    try:
        names = _output_names(module(*examples(None)))
    except Exception as error:
        shapes = {name: list(each.shape) for name, each in inputs.items()}
        raise BitsweepError(
            f"The module does not run on {shapes}: {last_line(error).rstrip('.')}. Give the right "
            "`inputs` in the model's file, the right `shapes`, or an .npz of valid inputs."
        ) from error
    try:
        # A batch of one would be taken for a constant.
        return export(2, open_axes(0))
    except torch.onnx.OnnxExporterError:
        log.info("the module cannot be exported with an open batch", exc_info=True)
    try:
        return export(None, open_axes() if any(ranged.values()) else None)
    except torch.onnx.OnnxExporterError as error:
        log.info("nor with a fixed one", exc_info=True)
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise BitsweepError(f"torch cannot export the module: {cause}") from error


def _output_names(outputs: Any) -> list[str]:
    if isinstance(outputs, Mapping) and all(map(torch.is_tensor, outputs.values())):
        return list(map(str, outputs))
    count = sum(map(torch.is_tensor, pytree.tree_leaves(outputs)))
    return ["logits"] if count == 1 else [f"output{index}" for index in range(count)]
