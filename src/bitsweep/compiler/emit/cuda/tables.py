"""A program as the C++ tables that a session runs, with the image and the weights beside them."""

import json
from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path

from bitsweep.results.cuda import CudaProgram, Entry, Launch, Placed
from bitsweep.results.decoder import Decoder

IMAGE, WEIGHTS = "kernels.fatbin", "weights.bin"
"""The assembler looks for these two files."""
SESSION = Path(__file__).with_name("session.h")


def _braced(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def _tensors(tensors: Sequence[Placed]) -> str:
    return _braced(_braced([_braced([x.space.upper(), x.offset]), x.nbytes]) for x in tensors)


def _entry(entry: Entry | None) -> str:
    if not entry:
        return "{}"
    return _braced([entry.first, entry.count, _tensors(entry.inputs), _tensors(entry.results)])


def _launch(launch: Launch) -> str:
    arguments = (_braced([space.upper(), f"{value}u"]) for space, value in launch.arguments)
    sizes = _braced(launch.grid), _braced(launch.block), launch.shared_bytes
    overlaps = str(launch.overlaps).lower()
    return _braced([f'"{launch.kernel}"', *sizes, overlaps, _braced(arguments)])


def tables(program: CudaProgram, decoder: Decoder | None) -> str:
    launches = "".join(f"    {_launch(each)},\n" for each in program.launches)
    entries = (_entry(program.entries.get(name)) for name in ("main", "prefill", "decode"))
    faults = (_braced([number, json.dumps(x)]) for number, x in program.fault_messages.items())
    limits = (0, 0, 0)
    if decoder:
        limits = 4 * prod(decoder.cache_shape), decoder.positions, decoder.vocabulary
    return f"""\
// What this model launches, and where its tensors lie.
#include "{SESSION.name}"

// On x86 a large section lies after all others, which stay within reach of 32-bit offsets. It may
// itself be out of that reach, so the code finds it through a pointer.
#ifdef __x86_64__
#define BITSWEEP_WEIGHTS_SECTION ".lrodata, \\"al\\""
#else
#define BITSWEEP_WEIGHTS_SECTION ".rodata"
#endif
asm(".pushsection .rodata\\n"
    ".balign 256\\n.Lbitsweep_image: .incbin \\"{IMAGE}\\"\\n"
    ".section " BITSWEEP_WEIGHTS_SECTION "\\n"
    ".balign 256\\n.Lbitsweep_weights: .incbin \\"{WEIGHTS}\\"\\n"
    ".section .data.rel.ro, \\"aw\\"\\n"
    ".balign 8\\n.Lbitsweep_pointer: .dc.a .Lbitsweep_weights\\n"
    ".popsection");
extern const char kImage[] asm(".Lbitsweep_image") __attribute__((visibility("hidden")));
extern const char* const kWeights asm(".Lbitsweep_pointer") __attribute__((visibility("hidden")));

namespace {{
const Launch kLaunches[] = {{
{launches}    {{}}}};
const Program kProgram = {{
    kImage, kWeights, {program.weights_bytes}, {program.arena_bytes},
    kLaunches, {len(program.launches)},
    {", ".join(entries)},
    {", ".join(map(str, limits))},
    {_braced(faults)}}};
}}  // namespace
"""
