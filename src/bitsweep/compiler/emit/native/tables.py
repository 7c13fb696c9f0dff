"""Entries as the C tables that a session runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import tvm
from tvm import tirx
from tvm.ir import Var
from tvm.sym import Analyzer

from bitsweep.compiler.emit.native.program import Entry, NotStraightError, Operand, Size
from bitsweep.compiler.emit.weights import WEIGHTS_SYMBOL

HEADERS = [Path(__file__).with_name(name) for name in ("session.h", "pool.h", "cpus.h")]
_OPERATORS = {
    tirx.Add: "({0} + {1})",
    tirx.Sub: "({0} - {1})",
    tirx.Mul: "({0} * {1})",
    tirx.FloorDiv: "floor_divide({0}, {1})",
    tirx.FloorMod: "({0} - floor_divide({0}, {1}) * {1})",
    tirx.Min: "({0} < {1} ? {0} : {1})",
    tirx.Max: "({0} < {1} ? {1} : {0})",
}


def tables(entries: Sequence[Entry], weights_bytes: int) -> str:
    written = _Tables()
    for entry in entries:
        written.add(entry)
    arena_bytes = max((entry.arena_bytes for entry in entries), default=0)
    kernels = "".join(
        f"int kernel{number}(void *, Value *, int32_t, Value *) "
        f'__asm__(SYMBOL_PREFIX "__tvm_ffi_{name}");\n'
        for name, number in written.kernels.items()
    )
    return f"""\
/* What this model calls, and where its tensors lie. */
#include "{HEADERS[0].name}"

extern const char {WEIGHTS_SYMBOL}[] __attribute__((visibility("hidden")));
{kernels}
static inline int64_t floor_divide(int64_t a, int64_t b) {{
  return a / b - (a % b && (a < 0) != (b < 0));
}}
{"".join(written.resizes)}
static const int64_t SIZES[] = {_rows([*written.sizes, 0])};
static const Operand OPERANDS[] = {_rows([*written.operands, "{0}"])};
static const Call CALLS[] = {_rows([*written.calls, "{0}"])};
static const Entry ENTRIES[] = {_rows([*written.entries, "{0}"])};
static const Program PROGRAM = {{
    {WEIGHTS_SYMBOL}, {weights_bytes}u, {arena_bytes}u,
    ENTRIES, CALLS, OPERANDS, SIZES, {len(written.operands)}, {len(written.sizes)}}};
"""


def _rows(rows: Iterable[object]) -> str:
    return "{\n" + "".join(f"    {row},\n" for row in rows) + "}"


def _braced(*values: object) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def in_c(size: Size, open_sizes: Sequence[Var]) -> str:
    if isinstance(size, tirx.IntImm):
        return str(size.value)
    if isinstance(size, Var):
        return f"open[{[size.same_as(each) for each in open_sizes].index(True)}]"
    if isinstance(size, tirx.Cast):
        return in_c(size.value, open_sizes)
    if type(size) not in _OPERATORS:
        raise NotStraightError
    return _OPERATORS[type(size)].format(in_c(size.a, open_sizes), in_c(size.b, open_sizes))


class _Tables:
    def __init__(self) -> None:
        self.kernels: dict[str, int] = {}
        self.sizes: list[str] = []
        self.operands: list[str] = []
        self.calls: list[str] = []
        self.entries: list[str] = []
        self.resizes: list[str] = []

    def add(self, entry: Entry) -> None:
        runs: dict[tuple[str, ...], int] = {}
        assignments: list[str] = []
        analyzer = Analyzer()

        def position(sizes: Sequence[Size]) -> int:
            texts = tuple(in_c(analyzer.simplify(size), entry.open_sizes) for size in sizes)
            if texts not in runs:
                runs[texts] = len(self.sizes)
                for text in texts:
                    if "open" in text:
                        assignments.append(f"  sizes[{len(self.sizes)}] = {text};\n")
                    self.sizes.append("0" if "open" in text else text)
            return runs[texts]

        def row(own: Operand) -> str:
            kind = tvm.DataType(own.dtype)
            facts = own.space.upper(), len(own.shape), kind.type_code, kind.bits
            return _braced(own.offset, position(own.shape), *facts)

        first, first_operand = len(self.calls), len(self.operands)
        for step in entry.steps:
            kernel = "NULL"
            if step.kernel:
                kernel = f"kernel{self.kernels.setdefault(step.kernel, len(self.kernels))}"
            spans = len(self.operands), len(step.operands), position(step.loops), len(step.loops)
            self.calls.append(_braced(kernel, *spans))
            self.operands += map(row, step.operands)
        resize = f"resize{len(self.entries)}"
        self.resizes.append(
            f"static void {resize}(const int64_t *open, int64_t *sizes) {{\n"
            f"{''.join(assignments)}}}\n"
        )
        operands = len(self.operands) - first_operand
        self.entries.append(_braced(first, len(entry.steps), first_operand, operands, resize))
