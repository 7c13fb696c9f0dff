"""How a C program asks its CPU for each feature, by the name that /proc/cpuinfo has for it."""

_VECTORS, _WIDE_VECTORS, _TILES = 0x6, 0xE6, 0x60000
"""The registers that the system must save, as bits of XCR0."""
_X86 = {
    (1, 0, "ECX", 0): {"pni": 0, "ssse3": 9, "sse4_1": 19, "sse4_2": 20, "movbe": 22, "popcnt": 23},
    (1, 0, "ECX", _VECTORS): {"fma": 12, "avx": 28, "f16c": 29},
    (7, 0, "EBX", 0): {"bmi1": 3, "bmi2": 8},
    (7, 0, "EBX", _VECTORS): {"avx2": 5},
    (7, 0, "EBX", _WIDE_VECTORS): {
        "avx512f": 16,
        "avx512dq": 17,
        "avx512ifma": 21,
        "avx512cd": 28,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, "ECX", 0): {"gfni": 8},
    (7, 0, "ECX", _WIDE_VECTORS): {
        "avx512vbmi": 1,
        "avx512_vbmi2": 6,
        "avx512_vnni": 11,
        "avx512_bitalg": 12,
        "avx512_vpopcntdq": 14,
    },
    (7, 0, "EDX", _WIDE_VECTORS): {"avx512_fp16": 23},
    (7, 0, "EDX", _TILES): {"amx_bf16": 22, "amx_tile": 24, "amx_int8": 25},
    (7, 1, "EAX", _VECTORS): {"avx_vnni": 4},
    (7, 1, "EAX", _WIDE_VECTORS): {"avx512_bf16": 5},
    (0x80000001, 0, "ECX", 0): {"abm": 5, "sse4a": 6, "tbm": 21},
    (0x80000001, 0, "ECX", _VECTORS): {"xop": 11, "fma4": 16},
}
"""By CPUID's leaf, subleaf and register."""


def _capabilities(word: str, **bits: int) -> dict[str, str]:
    return {flag: f"getauxval({word}) >> {bit} & 1" for flag, bit in bits.items()}


FEATURES: dict[str, dict[str, str]] = {
    "x86_64": {
        flag: f"cpuid_has({leaf:#x}, {subleaf}, {register}, {bit}, {saved:#x})"
        for (leaf, subleaf, register, saved), bits in _X86.items()
        for flag, bit in bits.items()
    },
    "aarch64": _capabilities("AT_HWCAP", asimdhp=10, asimdrdm=12, sha3=17, asimddp=20, sve=22)
    | _capabilities("AT_HWCAP", asimdfhm=23, fcma=14)
    | _capabilities("AT_HWCAP2", sve2=1, frint=8, i8mm=13, bf16=14),
    "arm": _capabilities("AT_HWCAP", neon=12, vfpv3=13, vfpv4=16, idiva=17),
}
