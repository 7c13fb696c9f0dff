"""ONNX Runtime on one node at a time, so that a caller can choose every node's inputs."""

from collections.abc import Iterable, Sequence

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from bitsweep.graph.external import array_in
from bitsweep.graph.reading import label, operands, subgraphs
from bitsweep.graph.rewrites.exact_norms import with_exact_norms
from bitsweep.support.errors import BitsweepError
from bitsweep.support.steplog import last_line

_Types = list[np.dtype | None]


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def _carrier(dtype: np.dtype) -> np.dtype:
    """ONNX Runtime takes and gives only NumPy's own types, so the others travel wider."""
    if dtype.type.__module__ != ml_dtypes.__name__:
        return dtype
    return np.dtype(np.float32 if is_float(dtype) else np.int8)


class NodeRunner:
    """Nodes that differ only in their names and shapes share a session."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self._opsets, self._version = list(model.opset_import), model.ir_version
        self._sessions: dict[bytes, tuple[onnxruntime.InferenceSession, _Types]] = {}
        self._options = options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # Each session would keep its largest buffers, and its own spinning threads.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    def __call__(
        self, node: onnx.NodeProto, inputs: Iterable[np.ndarray | None]
    ) -> list[np.ndarray]:
        """`inputs` are its operands in order, and any None is passed over.

        The results are those of the outputs that have a name.
        """
        plain = _without_names(node)
        arrays = dict(
            zip(operands(plain), (array for array in inputs if array is not None), strict=True)
        )
        key = plain.SerializeToString() + " ".join(a.dtype.name for a in arrays.values()).encode()
        feed = {
            _outer_name(name, array.dtype): np.asarray(array, _carrier(array.dtype), order="C")
            for name, array in arrays.items()
        }
        try:
            if key not in self._sessions:
                self._sessions[key] = self._open(plain, arrays)
            session, types = self._sessions[key]
            results = session.run(None, feed)
        except Exception as error:
            raise BitsweepError(
                f"ONNX Runtime cannot run {label(node)}: {last_line(error)}"
            ) from error
        return [r if t is None else r.astype(t) for r, t in zip(results, types, strict=True)]

    def _open(
        self, node: onnx.NodeProto, arrays: dict[str, np.ndarray]
    ) -> tuple[onnxruntime.InferenceSession, _Types]:
        element = helper.np_dtype_to_tensor_dtype
        graph = onnx.GraphProto(name="node")
        for name, array in arrays.items():
            given, carrier = _outer_name(name, array.dtype), _carrier(array.dtype)
            graph.input.append(helper.make_tensor_value_info(given, element(carrier), None))
            if given != name:
                graph.node.append(
                    helper.make_node("Cast", [given], [name], to=element(array.dtype))
                )
        graph.node.append(node)
        model = helper.make_model(graph, opset_imports=self._opsets, ir_version=self._version)
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
        elements = {value.name: value.type.tensor_type.elem_type for value in inferred}
        types: _Types = []
        for name in filter(None, node.output):
            dtype = helper.tensor_dtype_to_np_dtype(elements.get(name) or onnx.TensorProto.FLOAT)
            taken = _outer_name(name, dtype)
            types.append(None if taken == name else dtype)
            model.graph.output.append(onnx.ValueInfoProto(name=taken))
            if taken != name:
                cast = helper.make_node("Cast", [name], [taken], to=element(_carrier(dtype)))
                model.graph.node.append(cast)
        source = with_exact_norms(model).SerializeToString()
        return onnxruntime.InferenceSession(source, self._options, ["CPUExecutionProvider"]), types


def run_by_nodes(
    model: onnx.ModelProto, inputs: list[np.ndarray], threads: int
) -> list[np.ndarray]:
    """Holds only the tensors still needed, where a session may dequantize all weights at once."""
    graph, runner = model.graph, NodeRunner(model, threads)
    stored, outputs = {x.name: x for x in graph.initializer}, [x.name for x in graph.output]
    values = dict(zip((x.name for x in graph.input if x.name not in stored), inputs, strict=True))
    for node, done in zip(graph.node, last_readers(graph.node), strict=True):
        given = [array_in(stored[x]) if x in stored else values[x] for x in operands(node)]
        values.update(zip(filter(None, node.output), runner(node, given), strict=True))
        for name in done.difference(outputs):
            values.pop(name, None)
    return [values[name] for name in outputs]


def last_readers(nodes: Sequence[onnx.NodeProto]) -> list[set[str]]:
    """For each node, the tensors that no later one reads."""
    last = {name: index for index, node in enumerate(nodes) for name in operands(node)}
    return [{x for x in operands(node) if last[x] == index} for index, node in enumerate(nodes)]


def _outer_name(name: str, dtype: np.dtype) -> str:
    return name if _carrier(dtype) == dtype else f"{name} widened"


def _without_names(node: onnx.NodeProto) -> onnx.NodeProto:
    if subgraphs(node):
        return node
    return onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        attribute=node.attribute,
        input=[name and f"input {index}" for index, name in enumerate(node.input)],
        output=[name and f"output {index}" for index, name in enumerate(node.output)],
    )
