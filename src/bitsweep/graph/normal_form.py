"""One opset, fixed shapes but for the batch and any ranges, and constants and batch norm folded."""

from functools import partial

import onnx

from bitsweep.graph import onnx_file
from bitsweep.graph.branches import BranchFolder
from bitsweep.graph.external import as_inputs
from bitsweep.graph.fp16 import compute_in_float32, computes_in_halves
from bitsweep.graph.opsets import convert_opset, inline_functions
from bitsweep.graph.reading import copy_of, label, nested_nodes, subgraphs
from bitsweep.graph.rewrites import fused_operators
from bitsweep.graph.rewrites.matmuls import rewrite_matmuls
from bitsweep.graph.rewrites.pooling import name_global_pooling
from bitsweep.graph.rewrites.recurrent import state_steps, step_counts
from bitsweep.graph.rewrites.removed_operators import rewrite_removed_operators
from bitsweep.graph.rewrites.resize_axes import scale_every_axis
from bitsweep.graph.rewriting import rules_by_operator
from bitsweep.results.decoder import LENGTH_AXIS
from bitsweep.results.model import BATCH_AXIS
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line

OPSET = 21
_IR_VERSION = 10


def normalize(
    source: onnx.ModelProto, shapes: onnx_file.Shapes, has_batch: bool = True
) -> onnx.ModelProto:
    """Without `has_batch`, a first axis takes its size from `shapes`, as any other does."""
    model = copy_of(source)
    inline_functions(model)
    model = rewrite_removed_operators(model)
    _refuse_unsupported(model)
    if computes_in_halves(model):
        compute_in_float32(model)
    inputs = onnx_file.real_inputs(model)
    has_one_sample = not has_batch or any(map(onnx_file.is_batch_inside, inputs))
    for value in inputs:
        _fix_sizes(value, shapes, has_one_sample)
    _forget_inferred_shapes(model)
    model.ir_version = _IR_VERSION
    kept = onnx.GraphProto(input=inputs).input
    del model.graph.input[:]
    model.graph.input.extend(kept)
    model = _fold_fully(fused_operators.rewrite_fused_operators(convert_opset(model, OPSET)))
    if (rewritten := rewrite_matmuls(model)) is not model:
        model = _fold_fully(rewritten)
    return _with_known_steps(scale_every_axis(name_global_pooling(model)))


def with_batch(model: onnx.ModelProto, batch: int) -> onnx.ModelProto:
    """Fix the batch of a model in normal form, in place, and fold what was computed from it."""
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim[:1]:
            if not dim.HasField("dim_value") and not dim.dim_param.startswith(LENGTH_AXIS):
                dim.dim_value = batch
    _forget_inferred_shapes(model)
    return _fold_fully(model) if _unfolded(model) else model


def _with_known_steps(model: onnx.ModelProto) -> onnx.ModelProto:
    """A dynamic batch can hide a recurrent layer's number of steps, which unrolling needs."""
    if None not in step_counts(model).values():
        return model
    single, double = (step_counts(with_batch(copy_of(model), batch)) for batch in (1, 2))
    if single != double:
        # Several samples would run as one long sequence.
        return with_batch(model, 1)
    return state_steps(model, single)


def _unfolded(model: onnx.ModelProto) -> int:
    return sum(node.op_type in ("Shape", "Size", "If") for node in nested_nodes(model.graph))


def _fold_fully(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        with as_inputs(model) as result:
            result[0] = _folded(model)
    except onnx.shape_inference.InferenceError as error:
        raise BitsweepError(
            f"The model is not valid ONNX: {last_line(error).rstrip('.')}. Export it again."
        ) from error
    return result[0]


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The optimizer resolves sequences and infers through subgraphs, which may free more."""
    BranchFolder(model).fold()
    while True:
        model = _optimize(model)
        count, unfolded = len(model.graph.node), _unfolded(model)
        BranchFolder(model).fold()
        if (len(model.graph.node), _unfolded(model)) == (count, unfolded):
            return model


def _optimize(model: onnx.ModelProto) -> onnx.ModelProto:
    """Only its rewrites are wanted. It would compute constants with ONNX's Python evaluator."""
    # Importing the optimizer takes a second, which most compilations can spare.
    from onnxscript import ir, optimizer

    _drop_absent_last_inputs(model.graph)
    whole = ir.serde.deserialize_model(model)
    with rules_by_operator():
        optimizer.optimize_ir(whole, num_iterations=8, should_fold=lambda _: False)
    # Where it makes one Split of two Slices, that may come after a reader.
    whole.graph.sort()
    result: onnx.ModelProto = ir.serde.serialize_model(whole)
    onnx_file.edit_structure(result, partial(onnx.shape_inference.infer_shapes, data_prop=True))
    return result


def _drop_absent_last_inputs(graph: onnx.GraphProto) -> None:
    """The optimizer's rules count a node's inputs to tell whether it has a bias."""
    for node in nested_nodes(graph):
        # A Loop lists its optional inputs even when they are absent.
        while node.input and not node.input[-1] and not subgraphs(node):
            del node.input[-1]


def _forget_inferred_shapes(model: onnx.ModelProto) -> None:
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")


def _fix_sizes(value: onnx.ValueInfoProto, shapes: onnx_file.Shapes, has_one_sample: bool) -> None:
    tensor = value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        raise BitsweepError(f"Input {value.name!r} is no tensor. Export the model with tensors.")
    for dim in filter(onnx_file.names_batch, tensor.shape.dim if has_one_sample else ()):
        dim.dim_value = 1
    declared, first = onnx_file.declared_shape(value), int(not has_one_sample)
    given = shapes.get(value.name)
    if given is None:
        if None in declared[first:] or not tensor.HasField("shape"):
            example = ",".join(
                ("SIZE" if i >= first else "1") if size is None else str(size)
                for i, size in enumerate(declared)
            )
            raise BitsweepError(
                f"Input {value.name!r} has open dimensions. Give their sizes, as in "
                f"'+shapes={{MODEL:{{{value.name}:[{example or 'SIZES'}]}}}}'."
            )
    else:
        if not tensor.HasField("shape"):
            declared = [None] * len(given)
            tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in given)
        if len(given) != len(declared) or any(
            known not in (None, size) for known, size in zip(declared, given, strict=True)
        ):
            raise BitsweepError(
                f"shapes gives {list(given)} for input {value.name!r}, which the model declares "
                f"as {['open' if size is None else size for size in declared]}. "
                "Only open sizes can be set."
            )
        for dim, size in zip(tensor.shape.dim[first:], given[first:], strict=True):
            setattr(dim, "dim_param" if isinstance(size, str) else "dim_value", size)
    if first and declared and declared[0] is None:
        tensor.shape.dim[0].dim_param = BATCH_AXIS


def _refuse_unsupported(model: onnx.ModelProto) -> None:
    inner = (
        node for outer in model.graph.node for g in subgraphs(outer) for node in nested_nodes(g)
    )
    nodes = (*(node for node in model.graph.node if not fused_operators.is_fused(node)), *inner)
    called = {(node.domain, node.op_type) for node in nodes}
    if foreign := sorted(n for d, n in called if d not in ("", "ai.onnx") or not onnx.defs.has(n)):
        raise BitsweepError(
            f"These operators are not in the ONNX standard: {', '.join(foreign)}. "
            "Export the model without them."
        )
    inputs = {value.name for value in onnx_file.real_inputs(model)}
    for node in nested_nodes(model.graph):
        name = label(node)
        if any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute):
            raise BitsweepError(f"{name} is in training mode. Export the model in eval mode.")
        if node.op_type == "Reshape" and inputs.intersection(node.input[1:]):
            raise BitsweepError(
                f"{name} takes its shape from the input {node.input[1]!r}. Make it a constant."
            )
