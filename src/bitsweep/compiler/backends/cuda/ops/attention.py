"""A decoder's causal attention, with or without a key-value cache."""

from collections.abc import Iterator
from itertools import chain

from tvm import tirx

from bitsweep.compiler.backends.algorithm import Algorithm, Multiplier, Ranked, Signature
from bitsweep.compiler.backends.cuda.gpu import Gpu
from bitsweep.compiler.backends.cuda.ops.window import one_thread_each
from bitsweep.compiler.backends.cuda.writer import QUAD, Argument, c_type, carrier, listed
from bitsweep.compiler.ir.attention import Attention
from bitsweep.compiler.ir.kernel import Choice
from bitsweep.compiler.ir.launch import CudaKernel
from bitsweep.compiler.ir.plain import PlainKernel
from bitsweep.program.sizes import product_of
from bitsweep.results.program import Dimension

TEMPLATE = "attention.cuh"
_THREADS = 256
_TILE = 2048
"""The positions whose scores are in shared memory at once."""
_SOURCES = "queries", "keys", "values", "cosines", "sines"


def positions() -> tirx.PrimFunc:
    """The host has checked the positions."""
    batch, length, given, rows = sizes = [
        tirx.Var(name, "int64") for name in ("batch", "length", "given", "rows")
    ]
    arguments: list[Argument] = [
        ("tokens", [batch, length], "int64"),
        ("first", [given], "int64"),
        ("checked", [batch, length], "int64"),
        ("positions", [rows, length], "int64"),
        ("sequences", [rows], "int64"),
    ]
    names = listed(*(name for name, _, _ in arguments), *(size.name for size in sizes))
    count = product_of(Dimension(index=0), Dimension(index=1))
    return carrier(arguments, one_thread_each(f"bs::positions_of({names});", count))


class CausalAttention(Algorithm[Gpu, PlainKernel[Attention], Choice]):
    operator = Attention

    def multiplier(self, kernel: PlainKernel[Attention]) -> Multiplier:
        return Multiplier("float32 multiply-add", kind="fp32")

    def choices(self, kernel: PlainKernel[Attention]) -> Iterator[Ranked[Choice]]:
        op = kernel.op
        if op.is_causal and not op.masks and op.value_size <= QUAD * _THREADS:
            yield 1, Choice(self.name)

    def function(
        self, signature: Signature[PlainKernel[Attention]], choice: Choice
    ) -> tirx.PrimFunc:
        kernel, op = signature.kernel, signature.kernel.op
        dynamic = list(dict.fromkeys(size for size in chain(*kernel.forms) if size < 0))
        variables = {size: tirx.Var(f"size{index}", "int64") for index, size in enumerate(dynamic)}
        shapes = [[variables.get(size, size) for size in form] for form in kernel.forms]
        rows, tokens, _ = shapes[0]
        arguments: list[Argument] = [
            (name, shape, "float32") for name, shape in zip(_SOURCES, shapes, strict=False)
        ]
        if kernel.state:
            arguments += [
                ("positions", [rows, tokens], "int64"),
                ("sequences", [rows], "int64"),
                ("layer", [1], "int32"),
                ("cache", kernel.state, "float32"),
            ]
        arguments.append(("mixed", [rows, tokens, op.heads * op.value_size], "float32"))

        constants = _constants(kernel)
        members = [
            *(f"{c_type(dtype)}* {name};" for name, _, dtype in arguments),
            "int tokens;",
            *(f"static constexpr int {name} = {value};" for name, value in constants.items()),
            f"static constexpr float scale = {float(op.scale)}f, softcap = {float(op.softcap)}f;",
        ]
        types = "struct NAME_arguments {\n" + "".join(f"  {line}\n" for line in members) + "};\n"
        values = listed(
            *(f"{name} + {column}" for name, column in zip(_SOURCES, op.columns, strict=False)),
            *(name for name, _, _ in arguments[len(op.columns) :]),
            getattr(tokens, "name", tokens),
        )
        sizes = (
            Dimension(index=dynamic.index(size)) if size < 0 else size
            for size in kernel.forms[0][:2]
        )
        floats = QUAD * (_THREADS + -(-op.size // QUAD)) + constants["tile"]
        body, blocks = f"bs::attention(NAME_arguments{{{values}}});", product_of(op.heads, *sizes)
        return carrier(arguments, CudaKernel((), body, blocks, _THREADS, 4 * floats, types=types))


def _constants(kernel: PlainKernel[Attention]) -> dict[str, int]:
    """The template's. Without a cache its capacity is 0."""
    op, pitches = kernel.op, [form[-1] for form in kernel.forms[:3]]
    *_, layers, _, _, capacity, slot = kernel.state or (0,) * 5
    steps = op.size // 2 if op.rotates else op.size, op.value_size, slot, *op.columns, *pitches
    return {
        "heads": op.heads,
        "key_heads": op.key_heads,
        "size": op.size,
        "value_size": op.value_size,
        "window": op.window,
        "rotates": int(op.rotates),
        "is_aligned": int(all(step % QUAD == 0 for step in steps)),
        **dict(zip(("query_pitch", "key_pitch", "value_pitch"), pitches, strict=True)),
        "layers": layers,
        "capacity": capacity,
        "slot": slot,
        "tile": min(op.window or _TILE, capacity or _TILE, _TILE),
        "threads": _THREADS,
    }
