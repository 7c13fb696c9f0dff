"""bitsweep predict: a compiled library on images, on an .npz, or on text."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitsweep.datasets.arrays import read_arrays
from bitsweep.datasets.classes import class_names
from bitsweep.datasets.image_set import Entry
from bitsweep.datasets.inputs import Inputs
from bitsweep.datasets.readers import kind_of, read_unlabelled
from bitsweep.description import read_description
from bitsweep.errors import BitsweepError
from bitsweep.files import atomically
from bitsweep.hardware import physical_cores
from bitsweep.models.decoder import Decoder
from bitsweep.models.info import ModelInfo
from bitsweep.runtimes.place import Place
from bitsweep.runtimes.runner import without_compiler
from bitsweep.runtimes.workloads import listen, write_workloads
from bitsweep.settings import Preprocessing

if TYPE_CHECKING:
    from bitsweep.runtimes.tvm_library import TvmLibrary

_TOP = 5
_SPINS = "1000"


def main(options: Namespace) -> int:
    if (options.library / "model.so").is_file():
        options.library /= "model.so"
    described = read_description(options.library)
    model, place = ModelInfo(**described["model"]), Place(**described["target"])
    if reason := place.why_not_native():
        raise BitsweepError(
            f"{options.library} cannot run here: {reason}. Compile it for the target `host`."
        )
    if options.workloads and "record_workloads" not in described["passes"]:
        raise BitsweepError(
            "--workloads needs a library compiled with record_workloads, as in passes=[workloads]."
        )
    is_text = model.text and kind_of(options.inputs[0]) != "arrays"
    inputs = None if is_text else _inputs(model, described, options)
    if inputs is not None and not (options.output or model.classes):
        raise BitsweepError(
            "The model gives no classes to print. Name a file for its outputs: --output FILE.npz"
        )
    library = _open(options.library, place, described["batch"])
    seen = listen(library.machine) if options.workloads else None
    if inputs is not None:
        _predict(library, inputs, described["batch"], options.output)
    elif model.text == "causal":
        _generate(library, described, " ".join(options.inputs), options.tokens)
    else:
        _classify_texts(library, model, described, options.inputs)
    if seen is not None:
        write_workloads(seen, options.workloads)
    return 0


def _open(path: Path, place: Place, batch: int) -> TvmLibrary:
    without_compiler()
    # On busy cores, TVM's default spin would hold the command for minutes after its answer.
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", _SPINS)
    import bitsweep.runtimes.lean_tvm  # noqa: F401
    from bitsweep.runtimes.device import Device
    from bitsweep.runtimes.tvm_library import TvmLibrary

    device = Device(place)
    if place.cuda and not device.has_gpu:
        raise BitsweepError(f"{path} needs a CUDA GPU, and none is attached.")
    return TvmLibrary(path, min(place.threads, physical_cores()), batch, device)


def _inputs(model: ModelInfo, described: dict[str, Any], options: Namespace) -> Inputs:
    names = options.inputs
    if missing := [name for name in names if not Path(name).exists()]:
        raise BitsweepError(f"{missing[0]} does not exist.")
    if len(names) == 1 and kind_of(names[0]) == "arrays":
        rows = tuple(range(len(read_arrays(names[0], model.inputs)[0])))
        return Inputs(model=model, dataset="", arrays=names[0], rows=rows)
    if not described["preprocessing"]:
        arrays = ", ".join(f"{each.name} {each.dtype}{list(each.shape)}" for each in model.inputs)
        raise BitsweepError(f"The model takes no images. Give one .npz with: {arrays}.")
    images = (
        entry
        for name in names
        for entry in (read_unlabelled(name).entries if Path(name).is_dir() else [Entry(name)])
    )
    return Inputs(
        model=model,
        dataset="",
        preprocessing=Preprocessing(**described["preprocessing"]),
        images=tuple(images),
    )


def _each_sample(library: TvmLibrary, inputs: Inputs, batch: int) -> Iterator[list[np.ndarray]]:
    """An output without a batch axis is the same for every sample of its batch."""
    for arrays, count in inputs.batches(batch):
        outputs = library.run(arrays)
        for row in range(count):
            yield [each[row] if each.shape[:1] == (batch,) else each for each in outputs]


def _predict(library: TvmLibrary, inputs: Inputs, batch: int, output: Path | None) -> None:
    model, samples = inputs.model, _each_sample(library, inputs, batch)
    if output:
        arrays = {
            info.name: np.stack(each)
            for info, each in zip(model.outputs, zip(*samples, strict=True), strict=True)
        }
        with atomically(output) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        print(
            f"{output}: " + ", ".join(f"{name} {list(each.shape)}" for name, each in arrays.items())
        )
        return
    names = list(model.class_names)
    if model.is_imagenet_classifier:
        names = ["background"] * model.first_class(
            inputs.preprocessing or Preprocessing()
        ) + class_names()
    for name, outputs in zip(inputs.names, samples, strict=True):
        _print_classes(name, outputs[model.answer_output].ravel(), names)


def _print_classes(title: str, scores: np.ndarray, names: Sequence[str]) -> None:
    def name(index: int) -> str:
        return names[index] if index < len(names) else f"class {index}"

    print(title)
    if scores.size == 1:
        print(f"  {name(int(scores[0]))}")
        return
    scores = scores.astype(np.float64)
    if scores.min() < 0 or abs(scores.sum() - 1) > 0.01:
        scores = np.exp(scores - np.logaddexp.reduce(scores))
    for index in np.argsort(-scores, kind="stable")[:_TOP]:
        print(f"  {scores[index]:6.1%}  {name(index)}")


def _tokenizer(described: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(described["tokenizer"])


def _generate(library: TvmLibrary, described: dict[str, Any], prompt: str, count: int) -> None:
    from bitsweep.runtimes.generation import Generation

    if not described["decoder"]:
        raise BitsweepError(
            "This library has no prefill and decode; its compile.log says why, for a GPT-2. Give "
            "it an .npz of input_ids."
        )
    tokenizer, decoder = _tokenizer(described), Decoder(**described["decoder"])
    tokens = tokenizer.encode(prompt).ids
    for token in Generation(library.machine, decoder).greedy(list(tokens), count):
        if token == decoder.end_token:
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


def _classify_texts(
    library: TvmLibrary, model: ModelInfo, described: dict[str, Any], texts: Sequence[str]
) -> None:
    if not model.classes:
        raise BitsweepError(
            "The model gives no classes to print. Give it an .npz, and --output FILE.npz."
        )
    tokenizer, length = _tokenizer(described), model.inputs[0].shape[1]
    tokenizer.enable_padding(length=length)
    tokenizer.no_truncation()
    for text in texts:
        if len(encoded := tokenizer.encode(text)) > length:
            raise BitsweepError(
                f"The text has {len(encoded)} tokens, and the library takes {length}."
            )
        parts = (encoded.ids, encoded.attention_mask, encoded.type_ids)[: len(model.inputs)]
        outputs = library.run([np.array([each] * described["batch"]) for each in parts])
        _print_classes(text, outputs[0][0].ravel(), model.class_names)
