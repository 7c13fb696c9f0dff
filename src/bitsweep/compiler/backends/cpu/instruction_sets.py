"""The instruction sets that kernels are generated for, one row each."""

from dataclasses import dataclass, replace
from functools import partial

from tvm.target import Target, codegen

from bitsweep.targets.hardware import architecture_of


@dataclass(frozen=True)
class InstructionSet:
    """`lanes` counts 32-bit elements. The fields after `registers` name LLVM intrinsics.

    `byte_dot` adds four uint8 x int8 products to an int32. `byte_pairs` adds two of them into a
    saturating int16. `word_pairs` adds two int16 products into an int32, and `word_dot` adds them
    to one. `bfloat_dot` adds two bfloat16 products to a float32. `byte_sign` gives bytes the signs
    of others.

    Arm's: `signed_dot` adds four int8 x int8 products. `byte_matrix` multiplies two rows of eight
    uint8 by two of int8, and `signed_matrix` int8 by int8.
    `widening` multiplies int8 into int16, and then adds pairs into int32.
    `count_pairs` add neighbouring bytes, and then neighbouring halves onto a sum.
    A set that `rounds` can convert a vector of floats to the nearest integers, and one that
    `counts_bits` has a population count of whole lanes. One that `has_tiles` has AMX, and one that
    `rounds_bfloats` converts a vector of floats to bfloat16.
    """

    name: str
    features: tuple[str, ...]
    lanes: int
    registers: int
    byte_dot: str | None = None
    byte_pairs: str | None = None
    byte_sign: str | None = None
    signed_matrix: str | None = None
    word_pairs: str | None = None
    word_dot: str | None = None
    bfloat_dot: str | None = None
    signed_dot: str | None = None
    byte_matrix: str | None = None
    widening: tuple[str, str] | None = None
    count_pairs: tuple[str, str] | None = None
    rounds: bool = True
    counts_bits: bool = False
    has_tiles: bool = False
    rounds_bfloats: bool = False


_AVX2 = InstructionSet(
    "avx2",
    ("avx2", "fma"),
    lanes=8,
    registers=16,
    byte_pairs="llvm.x86.avx2.pmadd.ub.sw",
    byte_sign="llvm.x86.avx2.psign.b",
    word_pairs="llvm.x86.avx2.pmadd.wd",
)
_AVX512 = InstructionSet(
    "avx512",
    ("avx512bw",),
    lanes=16,
    registers=32,
    byte_pairs="llvm.x86.avx512.pmaddubs.w.512",
    word_pairs="llvm.x86.avx512.pmaddw.d.512",
)


PORTABLE = InstructionSet("portable", (), lanes=4, registers=16)


def _with_vnni(base: InstructionSet, feature: str) -> InstructionSet:
    return replace(
        base,
        name=f"{base.name}-vnni",
        features=(*base.features, feature),
        byte_dot=f"llvm.x86.avx512.vpdpbusd.{32 * base.lanes}",
        word_dot=f"llvm.x86.avx512.vpdpwssd.{32 * base.lanes}",
    )


_NEON = InstructionSet(
    "neon",
    (),
    4,
    32,
    widening=("llvm.aarch64.neon.smull", "llvm.aarch64.neon.saddlp"),
)
INSTRUCTION_SETS: dict[str, tuple[InstructionSet, ...]] = {
    "x86_64": (
        _with_vnni(_AVX512, "avx512vnni"),
        _AVX512,
        _with_vnni(_AVX2, "avx512vnni"),
        _with_vnni(_AVX2, "avxvnni"),
        _AVX2,
    ),
    "aarch64": (
        replace(
            _NEON,
            name="neon-i8mm",
            features=("i8mm",),
            byte_matrix="llvm.aarch64.neon.usmmla",
            signed_matrix="llvm.aarch64.neon.smmla",
        ),
        replace(_NEON, name="neon-dot", features=("dotprod",), signed_dot="llvm.aarch64.neon.sdot"),
        _NEON,
    ),
    "arm": (
        InstructionSet(
            "armv7-neon",
            ("neon",),
            4,
            16,
            rounds=False,
            count_pairs=("llvm.arm.neon.vpaddlu", "llvm.arm.neon.vpadalu"),
            widening=("llvm.arm.neon.vmulls", "llvm.arm.neon.vpaddls"),
        ),
    ),
}
"""By architecture, best first."""


def instruction_set_of(target: Target, most_lanes: int) -> InstructionSet:
    """A vector cannot be wider than a block of channels."""
    rows = INSTRUCTION_SETS.get(architecture_of(target.attrs.get("mtriple")), ())
    fitting = (isa for isa in (*rows, PORTABLE) if isa.lanes <= most_lanes)
    has = partial(codegen.target_has_features, target=target)
    best = next(isa for isa in fitting if all(map(has, isa.features)))
    if best.byte_pairs and codegen.target_has_features("avx512vpopcntdq", target):
        best = replace(best, counts_bits=True)
    if best.lanes != _AVX512.lanes or not has("avx512bf16"):
        return best
    best = replace(best, rounds_bfloats=True)
    if has("amx-int8") and has("amx-bf16"):
        return replace(best, name="amx", has_tiles=True)
    # From Sapphire Rapids on, which has this feature, the dot product is slower than float32.
    if has("serialize"):
        return best
    return replace(best, bfloat_dot="llvm.x86.avx512bf16.dpbf16ps.512")
