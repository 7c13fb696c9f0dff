"""bitsweep predict: a compiled library on samples of any kind, or on prompts."""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from itertools import islice, takewhile, tee
from pathlib import Path
from typing import Any

from bitsweep.cli.predictions import is_printable, print_outputs, save_outputs
from bitsweep.cli.task_predictions import mask_files, no_masks, print_predictions
from bitsweep.data.arrays import describe_arrays
from bitsweep.data.inputs import Inputs
from bitsweep.data.kinds.kind import SampleKind
from bitsweep.data.kinds.table import kind_of_raw
from bitsweep.data.kinds.text import TextKind, tokenizer_for
from bitsweep.data.sentences.encode import require_vocabulary
from bitsweep.data.sentences.tokenizer import plain_tokenizer
from bitsweep.data.stated import with_task
from bitsweep.measure.generation import generation_of
from bitsweep.results.library import LibraryInfo, read_info
from bitsweep.runtimes.instrument import listen, write_workloads
from bitsweep.runtimes.local import library_in, open_here, require_runnable
from bitsweep.runtimes.runner import without_compiler
from bitsweep.support.errors import BitsweepError
from bitsweep.support.owned_files import require_replaceable, writing_owned
from bitsweep.tasks.decoding import decoding_task, run_samples
from bitsweep.tasks.language.prompts import prompt_tokens, text_pieces

_Work = Callable[[Any], None]
"""What is left to do with the open library, once every argument has been checked."""


def main(options: Namespace) -> int:
    options.library = library_in(options.library)
    info = read_info(options.library)
    info.model = with_task(info.model, None)
    require_runnable(options.library, info)
    kind = kind_of_raw(info, options.inputs)
    is_text = isinstance(kind, TextKind)
    generates = is_text and info.model.text == "causal"
    _require_options(info, options, is_text, generates)
    work = _generation(info, options) if generates else _prediction(info, options, kind)
    without_compiler()
    library = open_here(options.library, info)
    seen = listen(library.machine) if options.workloads else None
    work(library)
    if seen is not None:
        with writing_owned(options.workloads) as file:
            write_workloads(seen, file)
    return 0


def _require_options(info: LibraryInfo, options: Namespace, is_text: bool, generates: bool) -> None:
    if options.workloads and "record_workloads" not in info.passes:
        raise BitsweepError(
            "--workloads needs a library compiled with record_workloads, as in passes=[workloads]."
        )
    if options.workloads and info.is_recorded:
        raise BitsweepError("--workloads needs a library for a CPU, as a GPU's runs as one graph.")
    if options.pairs and (generates or not is_text or len(options.inputs) % 2):
        raise BitsweepError("--pairs needs a text encoder, and an even number of texts.")
    if options.chat and not (generates and info.model.chat):
        raise BitsweepError("--chat needs a language model that has a chat template. Leave it out.")
    if options.masks and options.output:
        raise BitsweepError("--output saves the raw outputs, and no masks. Give one of the two.")
    if options.masks and is_text:
        raise no_masks()


def _require_outputs(
    options: Namespace, read: Sequence[str] = (), masks: Sequence[Path] = ()
) -> None:
    """No output may replace a file of the user's, one that is `read`, or another output."""
    written = {"--masks": masks, "--output": [options.output], "--workloads": [options.workloads]}
    taken: set[Path] = set()
    for option, named in written.items():
        paths = list(filter(None, named))
        require_replaceable(paths, option, [options.library, *read])
        resolved = {path.resolve() for path in paths}
        if both := taken & resolved:
            raise BitsweepError(f"{min(both)} would be written twice. Give {option} another path.")
        taken |= resolved


def _prediction(info: LibraryInfo, options: Namespace, kind: SampleKind) -> _Work:
    raw = options.inputs
    if options.pairs:
        raw = list(zip(raw[::2], raw[1::2], strict=True))
    inputs = Inputs.of(kind.from_raw(info, raw))
    for note in inputs.notes:
        print(f"bitsweep: {note}", file=sys.stderr)
    task = None if options.output else decoding_task(inputs, info.preprocessing)
    if options.masks and not task:
        raise no_masks()
    if not (options.output or task or is_printable(info.model)):
        raise BitsweepError(
            "The model gives no classes to print. Name a file for its outputs: --output FILE.npz"
        )
    masks = mask_files(inputs.names, options.masks) if options.masks else []
    _require_outputs(options, inputs.samples.files(), masks)

    def work(library: Any) -> None:
        if options.output:
            results = [(library.run(arrays), count) for arrays, count in inputs.batches(info.batch)]
            save_outputs(info.model, results, info.batch, options.output)
        elif task:
            print_predictions(task, inputs, run_samples(library.run, inputs, info.batch), masks)
        else:
            print_outputs(inputs, run_samples(library.run, inputs, info.batch))

    return work


def _generation(info: LibraryInfo, options: Namespace) -> _Work:
    arrays = f"give an .npz with {describe_arrays(info.model)}, and --output FILE.npz."
    if not (decoder := info.decoder):
        cause = info.why_no_generation
        raise BitsweepError(
            "This library cannot generate text: it has no prefill or decode"
            f"{f', because {cause}' if cause else ''}. For its logits, {arrays}"
        )
    if options.output:
        raise BitsweepError(f"The text after a prompt is printed, not saved. For logits, {arrays}")
    _require_outputs(options)
    tokenizer = plain_tokenizer(tokenizer_for(info, options.inputs))
    chat = info.model.chat if options.chat else None
    prompts = [prompt_tokens(tokenizer, text, chat) for text in options.inputs]
    require_vocabulary(info.model, prompts)
    ends = decoder.end_tokens

    def work(library: Any) -> None:
        generated = generation_of(library, decoder).greedy_batch(prompts, options.tokens, ends)
        # A later prompt's tokens wait in its copy, while an earlier one's are printed.
        for index, copy in enumerate(tee(generated, len(prompts))):
            ours = islice((token for owner, token in copy if owner == index), options.tokens)
            tokens = takewhile(lambda token: token not in ends, ours)
            # The prompt is printed with the first piece, as it may yet be refused.
            start = "" if chat else options.inputs[index]
            for piece in text_pieces(tokenizer, prompts[index], tokens):
                print(start, piece, sep="", end="", flush=True)
                start = ""
            print()

    return work
