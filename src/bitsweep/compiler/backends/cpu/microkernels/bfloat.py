"""The bfloat16 dot product. TVM has no such LLVM type, so a function in LLVM IR calls it."""

from tvm import tirx
from tvm.ir import Expr
from tvm.tirx.script import builder as T

_SOURCE = """
declare <{n} x float> @{intrinsic}(<{n} x float>, <{pairs} x bfloat>, <{pairs} x bfloat>)

define <{n} x float> @bitsweep_bfloat_dot(<{n} x float> %sum, <{n} x i32> %x, <{n} x i32> %w) {{
  %left = bitcast <{n} x i32> %x to <{pairs} x bfloat>
  %right = bitcast <{n} x i32> %w to <{pairs} x bfloat>
  %more = call <{n} x float> @{intrinsic}(
    <{n} x float> %sum, <{pairs} x bfloat> %left, <{pairs} x bfloat> %right)
  ret <{n} x float> %more
}}
"""


def define_dot(intrinsic: str, lanes: int) -> None:
    """Once in each function that calls `dot`."""
    source = _SOURCE.format(intrinsic=intrinsic, n=lanes, pairs=2 * lanes)
    with T.attr(0, "pragma_import_llvm", source):
        T.evaluate(tirx.call_llvm_intrin("void", "llvm.donothing"))


def dot(total: Expr, x: Expr, w: Expr, lanes: int) -> Expr:
    """Each lane of x and of w holds two bfloat16 numbers."""
    x, w = (tirx.reinterpret(f"int32x{lanes}", value) for value in (x, w))
    return tirx.call_pure_extern(f"float32x{lanes}", "bitsweep_bfloat_dot", total, x, w)
