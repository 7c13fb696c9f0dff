"""What must hold for any graph in int8."""

from bitsweep.quantize.driver import quantize_file
from bitsweep.support.numerics import relative_error
from helpers.data import export, inputs_for
from helpers.graphs import reference
from helpers.precisions import INT8, bundled, quantize
from helpers.verifying import Row

_WIDE_WEIGHTS = bundled("int8", weights={"bits": 16}, embeddings=False)
_WEIGHT_ROUNDING = 0.02
"""Of 16-bit weights, in the worst conditioned graphs. A misplaced gain is off many times over."""


def require_verified(model, folder, batch):
    """Through a sweep's own steps, with the bundled precision."""
    row = Row(model, folder, batch=batch)
    inputs_for(row.info, "calibration", count=8, pooled=True)
    row.source, table = folder / "quantized.onnx", folder / "layers.csv"
    quantize_file(row.float, folder / "calibration.json", INT8, 1, row.source, table)
    result = row.compile().verify()
    assert result["method"] == "kernels" and result["confirmed_results"]


def require_same_without_rounding(model, folder):
    """Verify compares a library with the quantized file, and this that file with the float one.

    Returns the quantized model, with its activations' rounding taken out.
    """
    path, info = export(model, folder)
    inputs = inputs_for(info, "calibration", count=8, pooled=True)
    unrounded, sample = quantize(path, inputs, _WIDE_WEIGHTS), inputs.sample(0)[0]
    graph = unrounded.graph
    constants = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        is_rounding = node.op_type in ("QuantizeLinear", "DequantizeLinear")
        if is_rounding and node.input[0] not in constants:
            node.op_type = "Identity"
            del node.input[1:]
    del graph.value_info[:]
    for got, want in zip(reference(unrounded, sample), reference(model, sample), strict=True):
        assert relative_error([got], [want]) < _WEIGHT_ROUNDING
    return unrounded
