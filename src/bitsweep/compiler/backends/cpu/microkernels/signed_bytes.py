"""Products of signed bytes, which are activations rounded in blocks, and weights' codes."""

from dataclasses import replace

from tvm import tirx
from tvm.ir import Expr

from bitsweep.compiler.backends import vectors as V
from bitsweep.compiler.backends.cpu.instruction_sets import InstructionSet
from bitsweep.compiler.backends.cpu.microkernels import neon
from bitsweep.compiler.backends.cpu.microkernels.arithmetic import portable_integers
from bitsweep.compiler.backends.cpu.microkernels.vector import VectorMicrokernel, by_lanes

_intrinsic = tirx.call_llvm_pure_intrin


def lowest_code(bits: int, isa: InstructionSet) -> int:
    """Codes of a whole byte are signed, unless the instruction wants them unsigned."""
    return -128 if bits == 8 and not isa.byte_dot else 0


def code_arithmetic(bits: int, isa: InstructionSet) -> VectorMicrokernel:
    """For codes of 4 bits or 8. It is exact over the 32 products of one block."""
    lanes, words, halves = isa.lanes, f"int32x{isa.lanes}", f"int16x{2 * isa.lanes}"

    def widened(pairs: Expr) -> Expr:
        return _intrinsic(words, isa.word_pairs, pairs, V.like(pairs, 1))

    def dot(total: Expr, x: Expr, codes: Expr) -> Expr:
        return _intrinsic(words, isa.byte_dot, total, V.reinterpret("uint8", codes), x)

    def small_pairs(total: Expr, x: Expr, codes: Expr) -> Expr:
        # Each half gets 16 products of at most 15 * 127.
        return total + _intrinsic(halves, isa.byte_pairs, V.reinterpret("uint8", codes), x)

    def signed_pairs(total: Expr, x: Expr, codes: Expr) -> Expr:
        # With the codes' signs moved to the activations, a pair cannot saturate.
        bytes_, zero = str(x.ty.dtype), V.like(x, 0)
        if isa.byte_sign:
            signed = _intrinsic(bytes_, isa.byte_sign, x, codes)
        else:
            signed = tirx.Select(codes < zero, zero - x, x)
        sizes = V.reinterpret("uint8", _intrinsic(bytes_, "llvm.abs", codes, tirx.const(False)))
        return total + widened(_intrinsic(halves, isa.byte_pairs, sizes, signed))

    if isa.byte_dot:
        return by_lanes("int8 dot product", lanes, "int32", dot, 4, "int8", kind="int8")
    if isa.byte_pairs and bits == 4:
        ukernel = by_lanes(
            "int4 pair products", lanes, "int16", small_pairs, 4, "int8", kind="int8"
        )
        return replace(ukernel, total=widened, scratch=2, own_peak="int4")
    if isa.byte_pairs:
        ukernel = by_lanes(
            "int8 pair products", lanes, "int32", signed_pairs, 4, "int8", kind="int8"
        )
        return replace(ukernel, scratch=5)
    return neon.signed_arithmetic(isa) if isa.widening else portable_integers(isa)
