"""x86's integer multiply-adds as Intel defines them, written in portable TIR.

With these, the kernels of an instruction set that this machine lacks still run, with that set's
vector width, tiles and weight order.
"""

from tvm import tirx


def _lanes(value):
    return int(str(value.ty.dtype).rpartition("x")[2])


def _sum_of_products(a, b, depth):
    lanes = _lanes(a) // depth

    def every(value, first):
        picked = tirx.Shuffle([value], list(range(first, lanes * depth, depth)))
        return tirx.Cast(f"int32x{lanes}", picked)

    products = [every(a, i) * every(b, i) for i in range(depth)]
    return sum(products[1:], products[0])


def emulated_intrinsic(dtype, name, *arguments):
    if "vpdpbusd" in name:
        return arguments[0] + _sum_of_products(*arguments[1:], 4)
    if "vpdpwssd" in name:
        return arguments[0] + tirx.reinterpret(dtype, _sum_of_products(*arguments[1:], 2))
    if "pmaddubs" in name or "pmadd.ub" in name:
        total = _sum_of_products(*arguments, 2)
        low, high = (tirx.Broadcast(tirx.const(v, "int32"), _lanes(total)) for v in (-32768, 32767))
        return tirx.Cast(dtype, tirx.Min(tirx.Max(total, low), high))
    if "pmadd" in name:
        return tirx.reinterpret(dtype, _sum_of_products(*arguments, 2))
    return tirx.call_llvm_pure_intrin(dtype, name, *arguments)


def emulated_bfloat_dot(total, x, w, lanes):
    def half(pairs, first):
        bits = tirx.Cast(f"uint32x{lanes}", tirx.Shuffle([pairs], list(range(first, 2 * lanes, 2))))
        return tirx.reinterpret(
            f"float32x{lanes}", bits << tirx.Broadcast(tirx.const(16, "uint32"), lanes)
        )

    return total + half(x, 1) * half(w, 1) + half(x, 0) * half(w, 0)
