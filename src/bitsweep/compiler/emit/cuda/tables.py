"""A GPU's program as C++ tables, with the image of its kernels and its weights beside them."""

import json
from pathlib import Path

from bitsweep.program.tables import TYPES_HEADER, Tables, braced
from bitsweep.program.weights import embedding
from bitsweep.results.decoder import Decoder
from bitsweep.results.program import Buffer, Program, Step

ALIGNMENT = 256
IMAGE = "kernels.fatbin"
"""The assembler looks for this file."""
HEADERS = [*map(Path(__file__).with_name, ("decoder-session.h", "session.h")), TYPES_HEADER]


def _add_calls(written: Tables, step: Step) -> None:
    for launch in step.launches:
        sizes = braced(*launch.grid), braced(*launch.block), launch.shared_bytes
        # A kernel takes only addresses and numbers, each of 64 bits.
        arguments = [
            Buffer(space=space, offset=value, shape=(), dtype="uint64")
            for space, value in launch.arguments
        ]
        overlaps = str(launch.overlaps).lower()
        written.add_call(braced(f'"{launch.kernel}"', *sizes, overlaps), arguments)


def tables(program: Program, decoder: Decoder | None) -> str:
    assert program.cuda
    messages = program.cuda.fault_messages.items()
    faults = braced(*(braced(number, json.dumps(text)) for number, text in messages))
    limits = braced()
    if decoder:
        entries = map(program.number_of, ("prefill", "decode"))
        limits = braced(*entries, decoder.sequences, decoder.positions, decoder.vocabulary)
    return f"""\
// What this model launches, and where its tensors lie.
#include "{HEADERS[0].name}"

{embedding(".Lbitsweep_weights", ALIGNMENT)}
// The weights may themselves be out of that reach, so the code finds them through a pointer.
asm(".pushsection .rodata\\n"
    ".balign {ALIGNMENT}\\n.Lbitsweep_image: .incbin \\"{IMAGE}\\"\\n.zero 16\\n"
    ".section .data.rel.ro, \\"aw\\"\\n"
    ".balign 8\\n.Lbitsweep_pointer: .dc.a .Lbitsweep_weights\\n"
    ".popsection");
extern const char kImage[] asm(".Lbitsweep_image") __attribute__((visibility("hidden")));
extern const char* const kWeights asm(".Lbitsweep_pointer") __attribute__((visibility("hidden")));

{Tables(program, _add_calls).source("kWeights")}
static const Model MODEL = {{PROGRAM, kImage, {faults}}};
[[maybe_unused]] static const Decoder DECODER = {limits};
"""
