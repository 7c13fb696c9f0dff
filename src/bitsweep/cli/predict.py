"""bitsweep predict: a compiled library on images, on an .npz, or on text."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitsweep.cli.predictions import Batches, is_printable, print_outputs, samples_of, save_outputs
from bitsweep.cli.task_predictions import decoding_task, no_masks, print_predictions
from bitsweep.data.arrays import read_arrays
from bitsweep.data.images.image_set import Entry
from bitsweep.data.images.readers import kind_of, read_unlabelled
from bitsweep.data.inputs import Inputs
from bitsweep.data.sentences.tokenizer import token_count
from bitsweep.data.stated import with_task
from bitsweep.measure.generation import generation_of
from bitsweep.results.decoder import Decoder
from bitsweep.results.library import LibraryInfo, read_info
from bitsweep.results.model import Chat, ModelInfo
from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.instrument import listen, write_workloads
from bitsweep.runtimes.local import library_in, open_here, require_runnable
from bitsweep.runtimes.runner import without_compiler
from bitsweep.support.errors import BitsweepError

if TYPE_CHECKING:
    from bitsweep.runtimes.tvm_library import TvmLibrary

_Named = tuple[Sequence[str], Sequence[Entry], Batches]
"""A title for each sample, the images if they are such, and their batches."""


def main(options: Namespace) -> int:
    options.library = library_in(options.library)
    info = read_info(options.library)
    info.model = with_task(info.model, None)
    model, probed = info.model, ProbedTarget(**dict(info.target))
    require_runnable(options.library, info)
    if options.workloads and "record_workloads" not in info.passes:
        raise BitsweepError(
            "--workloads needs a library compiled with record_workloads, as in passes=[workloads]."
        )
    if options.workloads and probed.cuda:
        raise BitsweepError("--workloads needs a library for a CPU, as a GPU's runs as one graph.")
    batch, is_text = info.batch, model.text and kind_of(options.inputs[0]) != "arrays"
    generates = is_text and model.text == "causal"
    if options.pairs and (generates or not is_text or len(options.inputs) % 2):
        raise BitsweepError("--pairs needs a text encoder, and an even number of texts.")
    if options.chat and not (generates and model.chat):
        raise BitsweepError("--chat needs a language model that has a chat template. Leave it out.")
    if options.masks and options.output:
        raise BitsweepError("--output saves the raw outputs, and no masks. Give one of the two.")
    task = None if options.output else decoding_task(info)
    if options.masks and not task:
        raise no_masks()
    if generates:
        _require_generation(model, info, options)
    else:
        titles, images, batches = (_texts if is_text else _files)(model, info, options)
        if not (options.output or task or is_printable(model)):
            raise BitsweepError(
                "The model gives no classes to print. Name a file for its outputs: "
                "--output FILE.npz"
            )
    without_compiler()
    library = open_here(options.library, info)
    seen = listen(library.machine) if options.workloads else None
    if generates and info.decoder:
        _generate(library, info, info.decoder, options)
    else:
        results = ((library.run(arrays), count) for arrays, count in batches)
        if options.output:
            save_outputs(model, list(results), batch, options.output)
        elif task:
            print_predictions(task, titles, images, samples_of(results, batch), options.masks)
        else:
            print_outputs(model, info.preprocessing, titles, results, batch)
    if seen is not None:
        write_workloads(seen, options.workloads)
    return 0


def _files(model: ModelInfo, info: LibraryInfo, options: Namespace) -> _Named:
    names = options.inputs
    if missing := [name for name in names if not Path(name).exists()]:
        raise BitsweepError(f"{missing[0]} does not exist.")
    if arrays := [name for name in names if kind_of(name) == "arrays"]:
        if len(names) > 1:
            raise BitsweepError(f"{arrays[0]} must be the only input. Run it by itself.")
        rows = tuple(range(len(read_arrays(names[0], model.inputs)[0])))
        inputs = Inputs(model=model, dataset="", arrays=names[0], rows=rows)
    elif how := info.preprocessing:
        images = tuple(entry for name in names for entry in _images_in(name))
        inputs = Inputs(model=model, dataset="", preprocessing=how, images=images)
    else:
        raise BitsweepError(f"The model takes no images. Give one .npz with: {_arrays_of(model)}.")
    return inputs.names, inputs.images, inputs.batches(info.batch)


def _images_in(name: str) -> Sequence[Entry]:
    if not Path(name).is_dir():
        return [Entry(name)]
    images = read_unlabelled(name)
    for note in images.notes:
        print(f"bitsweep: in {name}, {note}", file=sys.stderr)
    return images.entries


def _arrays_of(model: ModelInfo) -> str:
    return ", ".join(f"{each.name} {each.dtype}{list(each.shape)}" for each in model.inputs)


def _tokenizer(info: LibraryInfo) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(info.tokenizer or "")


def _require_generation(model: ModelInfo, info: LibraryInfo, options: Namespace) -> None:
    arrays = f"give an .npz with {_arrays_of(model)}, and --output FILE.npz."
    if not info.decoder:
        cause = info.why_no_generation
        raise BitsweepError(
            "This library cannot generate text: it has no prefill or decode"
            f"{f', because {cause}' if cause else ''}. For its logits, {arrays}"
        )
    if options.output:
        raise BitsweepError(f"The text after a prompt is printed, not saved. For logits, {arrays}")


def _generate(library: TvmLibrary, info: LibraryInfo, decoder: Decoder, options: Namespace) -> None:
    """Prints each piece of text as soon as it is whole."""
    from tokenizers.decoders import DecodeStream

    tokenizer, prompt = _tokenizer(info), " ".join(options.inputs)
    chat = info.model.chat if options.chat else None
    tokens = tokenizer.encode(
        _as_message(chat, prompt) if chat else prompt, add_special_tokens=not chat
    ).ids
    generation = generation_of(library, decoder)
    stream = DecodeStream(ids=tokens, skip_special_tokens=True)
    for index, token in enumerate(generation.greedy(tokens, options.tokens)):
        print(end="" if index or chat else tokenizer.decode(tokens))
        if token in (decoder.end_token, *decoder.other_end_tokens):
            break
        print(end=stream.step(tokenizer, token) or "", flush=True)
    print()


def _as_message(chat: Chat, text: str) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    conversation: Any = [{"role": "user", "content": text}]
    options: dict[str, Any] = {"chat_template": chat.template, "add_generation_prompt": True}
    return str(render_jinja_template([conversation], **options, **chat.tokens)[0][0])


def _texts(model: ModelInfo, info: LibraryInfo, options: Namespace) -> _Named:
    tokenizer, length = _tokenizer(info), token_count(model)
    name = model.inputs[0].open_axes.get(1)
    tokenizer.enable_padding(length=model.ranges[name].low if name else length)
    tokenizer.no_truncation()
    batches, step = [], 2 if options.pairs else 1
    samples = [options.inputs[at : at + step] for at in range(0, len(options.inputs), step)]
    for texts in samples:
        if len(encoded := tokenizer.encode(*texts)) > length:
            raise BitsweepError(
                f"The text has {len(encoded)} tokens, and the library takes {length}."
            )
        parts = (encoded.ids, encoded.attention_mask, encoded.type_ids)[: len(model.inputs)]
        batches.append(([np.array([each] * info.batch) for each in parts], 1))
    return [" | ".join(texts) for texts in samples], (), batches
