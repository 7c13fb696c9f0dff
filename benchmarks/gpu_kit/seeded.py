"""Makes a row's weights, its ONNX file and its expected outputs again, from seeds.

python seeded.py ROW_FOLDER
"""

import hashlib
import json
import lzma
import sys
import zlib
from pathlib import Path
from typing import Any

import arrange
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

HEADER_BYTES = 256
"""The start of the weights, which holds the digest of the rest."""


def normal(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """RandomState gives the same numbers in every NumPy."""
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype("f4")


def scaled(tensor: onnx.TensorProto, seed: str, gains: list[list[float]]) -> np.ndarray:
    """Seeded values of the tensor's type, with a gain along each of its first two axes."""
    shape, dtype = tuple(tensor.dims), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    values = normal(seed, shape)
    for axis, own in enumerate(gains):
        values *= np.array(own, "f4").reshape(-1, *[1] * (len(shape) - axis - 1))
    if "int" in dtype.name:
        values = np.clip(np.rint(values), -(most := ml_dtypes.iinfo(dtype).max), most)
    return values.astype(dtype)


def inputs(shape: list[int], vocabulary: int | None) -> np.ndarray:
    if vocabulary:
        return np.random.RandomState(0).randint(0, vocabulary, shape).astype(np.int64)
    return normal("input", tuple(shape))


def laid_out(values: np.ndarray, recipe: dict[str, Any]) -> bytes:
    """As a kernel reads them."""
    if not recipe["function"]:
        return values.tobytes()
    weights = (values.T if recipe["is_transposed"] else values).astype(recipe["dtype"])
    lay_out = getattr(arrange, recipe["function"])
    return lay_out(weights.reshape(recipe["shape"]), **recipe["arguments"])["weights"].tobytes()


def restore(folder: Path) -> None:
    row = json.loads(lzma.decompress((folder / "row.json.xz").read_bytes()))
    model = onnx.load_from_string(lzma.decompress((folder / "hollow.onnx.xz").read_bytes()))
    weights = bytearray(lzma.decompress((folder / "hollow.bin.xz").read_bytes()))
    for tensor in (each for each in model.graph.initializer if each.name in row["tensors"]):
        values = scaled(tensor, **row["tensors"][tensor.name])
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        for recipe in (each for each in row["recipes"] if each["tensor"] == tensor.name):
            data = laid_out(values, recipe)
            weights[recipe["offset"] : recipe["offset"] + len(data)] = data
    digest = hashlib.sha256(bytes(HEADER_BYTES) + weights[HEADER_BYTES:]).hexdigest()
    if not weights.startswith(digest.encode()):
        sys.exit(f"{folder}: the seeded weights are not those that were compiled.")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    given = inputs(row["input_shape"], row["vocabulary"])
    (expected,) = session.run(None, {session.get_inputs()[0].name: given})
    (folder / "check.bin").write_bytes(given.tobytes() + expected.tobytes())
    (folder / "weights.bin").write_bytes(weights)


if __name__ == "__main__":
    restore(Path(sys.argv[1]))
