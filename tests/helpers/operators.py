"""The operator tests of the onnx package, run through export's normal form and the compiler."""

import copy
import importlib
import json
import pkgutil
import re
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

from bitsweep.compiler.frontend.importer import ImporterError
from bitsweep.graph.normal_form import normalize
from bitsweep.support.errors import BitsweepError
from helpers.compiling import Compiled, imported
from helpers.runtime import run_compiled

OPERATORS = """
Add And ArgMax AveragePool BatchNormalization Cast Clip Concat Conv ConvTranspose DepthToSpace Div
Dropout Equal Erf Exp Expand Flatten GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
Greater HardSigmoid HardSwish Identity InstanceNormalization LSTM LayerNormalization LeakyRelu Log
MatMul Max MaxPool Min Mish Mul Neg Not PRelu Pad Pow RNN Reciprocal ReduceL2 ReduceMean ReduceSum
Relu Reshape Resize Shape Sigmoid Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile Transpose
Unsqueeze Where QuantizeLinear DequantizeLinear Compress DFT NonMaxSuppression NonZero OneHot STFT
TopK Attention RMSNormalization RotaryEmbedding Swish
""".split()  # noqa: SIM905
_ALL_INPUTS_VARY = {"Add", "And", "Concat", "Div", "Equal", "Greater", "MatMul", "Max", "Min"}
_ALL_INPUTS_VARY |= {"Mul", "Sub", "Where", "Gather", "GatherElements", "GatherND"}
_ALL_INPUTS_VARY |= {"Compress", "NonMaxSuppression", "Attention"}
OUTCOMES_FILE = Path(__file__).with_name("operator_outcomes.json")
"""By case: passed or refused. Another release of onnx may have cases that it lacks."""


@cache
def expected_outcomes():
    return json.loads(OUTCOMES_FILE.read_text())


def is_expected(case, kind):
    expected = expected_outcomes().get(case.name)
    return kind == expected if expected else kind in ("passed", "refused")


@cache
def cases_of(operator):
    """Importing a module of cases generates them."""
    names = {m.name.replace("_", ""): m.name for m in pkgutil.iter_modules(node_cases.__path__)}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        module = names[operator.lower()]
        importlib.import_module(f"{node_cases.__name__}.{module}")
    return [
        case
        for case in node_cases._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [operator]
        and "expanded" not in case.name
    ]


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(case, as_library=True, imports_only=False):
    """Passed, refused by name, or something worse, and a detail.

    Weights, shapes and axes are inputs in these tests, and become the constants that they are in
    a real model. A library runs as in verify and predict, without TVM's compiler. With
    `imports_only`, a case passes once it is past the importer, which is where refusals are made.
    """
    model, (inputs, expected) = copy.deepcopy(case.model), case.data_sets[0]
    inputs, operator = list(map(_array, inputs)), model.graph.node[0].op_type
    varying = len(inputs) if operator in _ALL_INPUTS_VARY else 1
    for value, array in list(zip(model.graph.input, inputs, strict=True))[varying:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    try:
        batch = next((len(each) for each in inputs if np.ndim(each)), 1)
        normal = normalize(model, {})
        if imports_only:
            imported(normal, batch)
            return "passed", ""
        compiled = Compiled(normal, passes="O3", batch=batch)
        run = partial(run_compiled, compiled) if as_library else compiled.once
        outputs = run(*map(np.asarray, inputs[:varying]))
    except ImporterError as error:
        return "crashed", str(error)
    except BitsweepError as error:
        names = [operator, *(repr(each.name) for each in (*model.graph.input, *model.graph.output))]
        is_named = re.search("|".join(map(re.escape, names)), str(error))
        return "refused" if is_named else "refused without a name", str(error)
    except Exception as error:  # noqa: BLE001
        return "crashed", f"{type(error).__name__}: {str(error).strip()[-200:]}"
    outputs = outputs if isinstance(outputs, list) else [outputs]
    for got, want in zip(outputs, map(np.asarray, map(_array, expected)), strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return "wrong", f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
        if want.dtype.kind in "biu":
            is_right = np.array_equal(got, want)
        else:
            step = max(case.rtol, 2.0**-10 if want.dtype == np.float16 else 0)
            is_right = np.allclose(got.astype(float), want.astype(float), step, 1e-5, True)
        if not is_right:
            return "wrong", f"{got.ravel()[:6]} for {want.ravel()[:6]}"
    return "passed", ""
