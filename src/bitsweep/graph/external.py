"""Models whose large tensors stay on disk, as they must where they pass what one ONNX file holds.

In memory such a tensor names its file by an absolute path.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import atomically

MOST_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - 2**26
FEWEST_EXTERNAL_VALUES = 2**16
_PAGE = 2**16
_GRAPH_TAG = bytes([onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2])
"""In protobuf, it announces the graph's length, and then its bytes."""
_LENGTH_BYTES = 5
_Proto = TypeVar("_Proto", onnx.ModelProto, onnx.GraphProto)


def without_field(message: _Proto, name: str) -> _Proto:
    """A copy that never touches that field, as copying weights takes long."""
    return type(message)(**{x.name: value for x, value in message.ListFields() if x.name != name})


def stored_bytes(tensor: onnx.TensorProto) -> int:
    if not uses_external_data(tensor):
        # ByteSize copies the tensor, which is slow for a model's weights.
        return 4 * prod(tensor.dims) if tensor.data_type == tensor.FLOAT else int(tensor.ByteSize())
    itemsize = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return int(ExternalDataInfo(tensor).length or prod(tensor.dims) * itemsize)


def is_large(model: onnx.ModelProto) -> bool:
    return sum(map(stored_bytes, model.graph.initializer)) > MOST_INLINE_BYTES


def is_serializable(model: onnx.ModelProto) -> bool:
    """Whether the tensors that it holds in memory fit one ONNX file."""
    held = (tensor for tensor in model.graph.initializer if not uses_external_data(tensor))
    return sum(map(stored_bytes, held)) <= MOST_INLINE_BYTES


def is_large_in_floats(model: onnx.ModelProto) -> bool:
    return 4 * sum(prod(tensor.dims) for tensor in model.graph.initializer) > MOST_INLINE_BYTES


def require_small(model: onnx.ModelProto) -> onnx.ModelProto:
    """For a quantizer that needs all of it in memory, several times."""
    if is_large(model):
        raise BitsweepError(
            "The weights pass 2 GB, which ONNX Runtime's quantizer cannot take. Leave that "
            "baseline out, with baselines=[]."
        )
    return model


def on_disk(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return list(filter(uses_external_data, model.graph.initializer))


def _locate(tensor: onnx.TensorProto, path: Path | str) -> None:
    next(entry for entry in tensor.external_data if entry.key == "location").value = str(path)


def _bytes_of(tensor: onnx.TensorProto) -> np.ndarray:
    info = ExternalDataInfo(tensor)
    return np.memmap(info.location, np.uint8, "r", info.offset or 0, stored_bytes(tensor))


def _inline(tensor: onnx.TensorProto) -> onnx.TensorProto:
    tensor.raw_data = _bytes_of(tensor).tobytes()
    tensor.ClearField("data_location")
    del tensor.external_data[:]
    return tensor


def array_in(tensor: onnx.TensorProto) -> np.ndarray:
    """One on disk is mapped for as long as the array lives."""
    if not uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if stored_bytes(tensor) == prod(tensor.dims) * dtype.itemsize:
        return np.asarray(_bytes_of(tensor)).view(dtype).reshape(tensor.dims)
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    return numpy_helper.to_array(_inline(copy))


def attach_weights(model: onnx.ModelProto, folder: Path, mapped: bool = False) -> None:
    """Loads the weights of a model that was read without them.

    Its large tensors stay on disk if it is large, or if they are to be `mapped`.
    """
    kept = []
    for tensor in on_disk(model) if mapped or is_large(model) else ():
        if prod(tensor.dims) >= FEWEST_EXTERNAL_VALUES:
            path = (folder / ExternalDataInfo(tensor).location).resolve()
            if not path.is_relative_to(folder.resolve()):
                raise ValueError(f"{path} lies outside the model's folder")
            _locate(tensor, path)
            _bytes_of(tensor)
            tensor.data_location = onnx.TensorProto.DEFAULT
            kept.append(tensor)
    onnx.load_external_data_for_model(model, str(folder))
    for tensor in kept:
        tensor.data_location = onnx.TensorProto.EXTERNAL


def load_model(path: Path, mapped: bool = False) -> onnx.ModelProto:
    model = onnx.load(path, load_external_data=False)
    attach_weights(model, path.parent, mapped)
    return model


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """A large one's weights go to a second file, which the model in memory then names too."""
    data = path.with_name(f"{path.name}.data").resolve()
    if is_large(model):
        move_to_disk(model, data)
        with atomically(path) as partial, _relative(model):
            partial.write_bytes(model.SerializeToString())
        return
    with atomically(path) as partial, partial.open("wb") as file:
        _write_by_tensors(model, file)
    data.unlink(missing_ok=True)


def _write_by_tensors(model: onnx.ModelProto, file: IO[bytes]) -> None:
    """Serializing all of it at once would take three more copies of its weights."""
    file.write(without_field(model, "graph").SerializeToString() + _GRAPH_TAG)
    start = file.seek(_LENGTH_BYTES, os.SEEK_CUR)
    file.write(without_field(model.graph, "initializer").SerializeToString())
    for tensor in model.graph.initializer:
        piece = onnx.GraphProto(initializer=[tensor])
        if uses_external_data(tensor):
            _inline(piece.initializer[0])
        file.write(piece.SerializeToString())
    length = file.tell() - start
    # A varint has seven bits in each byte, and the eighth says that another follows.
    *lower, highest = (length >> 7 * place & 0x7F for place in range(_LENGTH_BYTES))
    file.seek(start - _LENGTH_BYTES)
    file.write(bytes([*(bits | 0x80 for bits in lower), highest]))


def move_to_disk(model: onnx.ModelProto, path: Path) -> None:
    with atomically(path) as partial, partial.open("wb") as file:
        for tensor in model.graph.initializer:
            is_outside = uses_external_data(tensor)
            if is_outside or (tensor.raw_data and prod(tensor.dims) >= FEWEST_EXTERNAL_VALUES):
                offset = file.seek(file.tell() + -file.tell() % _PAGE)
                length = file.write(_bytes_of(tensor).data if is_outside else tensor.raw_data)
                tensor.ClearField("raw_data")
                del tensor.external_data[:]
                for key, value in (("location", path), ("offset", offset), ("length", length)):
                    tensor.external_data.add(key=key, value=str(value))
                tensor.data_location = onnx.TensorProto.EXTERNAL


@contextmanager
def _relative(model: onnx.ModelProto) -> Iterator[Path | None]:
    """As ONNX wants the paths. It gives the folder that they start from."""
    tensors = on_disk(model)
    paths = [Path(ExternalDataInfo(tensor).location) for tensor in tensors]
    folder = Path(os.path.commonpath([path.parent for path in paths])) if paths else None
    for tensor, path in zip(tensors, paths, strict=True):
        _locate(tensor, path.relative_to(folder or ""))
    try:
        yield folder
    finally:
        for tensor, path in zip(tensors, paths, strict=True):
            _locate(tensor, path)


def serialized(model: onnx.ModelProto) -> tuple[bytes, Path | None]:
    """And the folder of the weights that it leaves on disk."""
    with _relative(model) as folder:
        return model.SerializeToString(), folder


@contextmanager
def as_inputs(model: onnx.ModelProto) -> Iterator[list[onnx.ModelProto]]:
    """Hides a large model's tensors on disk from a rewrite, whose result goes in the list."""
    if not is_large(model):
        yield [model]
        return
    hidden = onnx.GraphProto(initializer=on_disk(model)).initializer
    for index in reversed(range(len(model.graph.initializer))):
        if uses_external_data(model.graph.initializer[index]):
            del model.graph.initializer[index]
    count = len(model.graph.input)
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in hidden
    )
    result = [model]
    yield result
    del result[0].graph.input[count:]
    result[0].graph.initializer.extend(hidden)
