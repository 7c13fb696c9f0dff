"""From a target's settings to the description that TVM takes, and the features that it needs."""

import ctypes
from collections.abc import Collection, Sequence

from tvm.target import Target, codegen

from bitsweep.support.errors import BitsweepError, nearest
from bitsweep.targets.hardware import architecture_of, cpu_flags
from bitsweep.targets.settings import Llvm

TILE_FLAGS = frozenset({"amx_tile", "amx_int8", "amx_bf16"})
TILE_REQUEST = 158, 0x1023, 18
"""The system call that asks for AMX: arch_prctl, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA."""
_SAME_NAME = "ssse3 sse4a popcnt avx avx2 fma fma4 xop f16c bmi2 movbe gfni tbm"
_SAME_AVX512 = "f cd bw dq vl vbmi ifma"
_LINUX_FLAGS = {
    "x86_64": {
        **{name: name for name in _SAME_NAME.split()},
        **{f"avx512{name}": f"avx512{name}" for name in _SAME_AVX512.split()},
        **{
            f"avx512{name}": f"avx512_{name}"
            for name in ("vnni", "vbmi2", "bitalg", "vpopcntdq", "bf16", "fp16")
        },
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "avxvnni": "avx_vnni",
        **{flag.replace("_", "-"): flag for flag in TILE_FLAGS},
    },
    "aarch64": {
        **{name: name for name in ("i8mm", "bf16", "sve", "sve2", "sha3")},
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "rdm": "asimdrdm",
        "fp16fml": "asimdfhm",
        "complxnum": "fcma",
        "fptoint": "frint",
    },
    "arm": {"neon": "neon", "vfp3": "vfpv3", "vfp4": "vfpv4", "hwdiv-arm": "idiva"},
}
"""The features that LLVM may use in our code, and their names in /proc/cpuinfo."""
_UNCHECKED = {
    "x86_64": """
        egpr ndd nf ccmp cf ppx push2pop2 zu avx10.1 avx10.2 avxifma avxneconvert avxvnniint8
        avxvnniint16 movrs
    """,
    "aarch64": """
        cmpbr cpa cssc faminmax fprcvt hbc mops sme sve-b16b16 sve-bitperm sve-sha3 sve2p1 sve2p2
    """,
    "arm": "fp-armv8d16sp v8 dotprod bf16 i8mm mve",
}
"""The others that LLVM would use unasked, APX's first. /proc/cpuinfo does not show them on every
kernel, so no library could tell whether it may run, and they are turned off."""
_GENERIC = "generic"


def resolve(
    cpu: str,
    triple: str | None = None,
    attributes: Sequence[str] = (),
    device_flags: Collection[str] | None = None,
) -> Llvm:
    """`host` is this CPU, or the one with the `device_flags`."""
    llvm: Llvm = {"kind": "llvm", **({"mtriple": triple} if triple else {})}
    if triple and triple.endswith("hf"):
        llvm["mfloat-abi"] = "hard"
    changes = list(attributes)
    if cpu == "host":
        if device_flags is None:
            if architecture_of(triple) != architecture_of():
                raise BitsweepError(
                    f"This machine is not {triple}. Give the target a `cpu`, or `generic`."
                )
            llvm["mcpu"], device_flags = str(codegen.llvm_get_system_cpu()), _usable_flags()
        # A virtual machine can hide some of a model's features, or report an older model.
        implied = _features(llvm)
        present = {name for name, flag in _flags(llvm).items() if flag in device_flags}
        changes[:0] = [f"+{n}" for n in sorted(present - implied)] + [
            f"-{n}" for n in sorted(implied - present)
        ]
    elif cpu != _GENERIC:
        _require_known(cpu, llvm)
        llvm["mcpu"] = cpu
    changes += _unchecked_turned_off(llvm, changes)
    return {**llvm, "mattr": changes} if changes else llvm


def _usable_flags() -> frozenset[str]:
    """A sandbox can list AMX, and refuse it."""
    flags = cpu_flags()
    if flags & TILE_FLAGS and not _is_granted_tiles():
        return flags - TILE_FLAGS
    return flags


def _is_granted_tiles() -> bool:
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, TILE_REQUEST)) == 0)


def _unchecked_turned_off(llvm: Llvm, changes: list[str]) -> list[str]:
    unchecked = _UNCHECKED.get(architecture_of(llvm.get("mtriple")), "").split()
    if asked := [name for name in unchecked if f"+{name}" in changes]:
        raise BitsweepError(
            f"A library cannot check that its CPU has {asked[0]}. Remove +{asked[0]} from the "
            "target's `attributes`."
        )
    target = Target({**llvm, "mattr": changes})
    present = set(map(str, codegen.llvm_get_cpu_features(target)))
    return [f"-{name}" for name in unchecked if name in present]


def required_flags(llvm: Llvm) -> list[str]:
    """What /proc/cpuinfo must list for code of this target to run."""
    return sorted(_flags(llvm)[name] for name in _features(llvm))


def _flags(llvm: Llvm) -> dict[str, str]:
    return _LINUX_FLAGS.get(architecture_of(llvm.get("mtriple")), {})


def _features(llvm: Llvm) -> set[str]:
    target = Target(llvm)
    return {name for name in _flags(llvm) if codegen.target_has_features(name, target)}


def _require_known(cpu: str, llvm: Llvm) -> None:
    known = [str(name) for name in codegen.llvm_get_cpu_archlist(Target(llvm))]
    if cpu not in known:
        closest = nearest(cpu, known or [_GENERIC])
        architecture = architecture_of(llvm.get("mtriple"))
        raise BitsweepError(
            f"LLVM knows no CPU {cpu!r} for {architecture}. The nearest is {closest!r}; another "
            "architecture needs a `triple`."
        )
