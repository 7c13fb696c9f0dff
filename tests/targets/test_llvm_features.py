"""LLVM may use no feature that a library does not check for."""

import re

import pytest
from tvm import te, tirx
from tvm.target import Target, codegen

from bitsweep.support.errors import BitsweepError
from bitsweep.targets import cpu_features

X86 = "x86_64-linux-gnu"
BASELINE = "64bit 64bit-mode cmov cx8 fxsr mmx nopl sse sse2 x87"
NEVER_UNASKED = """
adx aes cldemote clflushopt clwb clzero cmpccxadd crc32 cx16 enqcmd fsgsbase hreset invpcid kl lwp
movdir64b movdiri mwaitx pclmul pconfig pku prefetchi prfchw ptwrite rdpid rdpru rdrnd rdseed sahf
serialize sha sha512 shstk sm3 sm4 tsxldtrk uintr usermsr vaes vpclmulqdq waitpkg wbnoinvd widekl
avx512vp2intersect
"""
"""Only an intrinsic, an atomic or x87 code brings in these, or AMX or XSAVE."""
NOT_INSTRUCTIONS = (
    r"amx-|xsave|fast-|slow-|false-deps|prefer-|no-bypass|tuning-|allow-|idiv|branch|sbb-|lea-|"
    r"macrofusion|ermsb|fsrm|vzeroupper|use-|pad-|sse-unaligned"
)


def features(llvm):
    return set(map(str, codegen.llvm_get_cpu_features(Target(llvm))))


def test_each_feature_of_the_richest_x86_cpus_is_checked_or_off_or_never_used():
    bare = Target({"kind": "llvm", "mtriple": X86})
    known = {*cpu_features._LINUX_FLAGS["x86_64"], *BASELINE.split(), *NEVER_UNASKED.split()}
    cpus = ["bdver4", "btver2", "clearwaterforest", "diamondrapids", "knm", "novalake", "znver5"]
    assert set(cpus) <= set(map(str, codegen.llvm_get_cpu_archlist(bare)))
    for cpu in cpus:
        others = features(cpu_features.resolve(cpu, X86)) - known
        assert not [name for name in others if not re.match(NOT_INSTRUCTIONS, name)], cpu


@pytest.mark.parametrize(
    ("cpu", "triple", "off", "needed"),
    [
        ("diamondrapids", X86, "egpr", {"avx512_vnni", "avx512_fp16", "avx512vl", "avx_vnni"}),
        ("apple-m4", "aarch64-linux-gnu", "sme", {"asimddp", "i8mm", "bf16", "fcma"}),
        ("c1-ultra", "aarch64-linux-gnu", "mops", {"asimddp", "i8mm", "sve2"}),
        ("cortex-a76", "armv7a-linux-gnueabihf", "fp-armv8", {"neon", "vfpv4", "idiva"}),
    ],
)
def test_what_can_be_checked_stays_on(cpu, triple, off, needed):
    llvm = cpu_features.resolve(cpu, triple)
    assert off in features({"kind": "llvm", "mtriple": triple, "mcpu": cpu}) - features(llvm)
    assert needed <= set(cpu_features.required_flags(llvm))


def test_diamond_rapids_code_has_none_of_apxs_registers():
    rows = [te.placeholder((999,), "int64") for _ in range(24)]
    total = te.compute((999,), lambda i: sum(row[i] for row in rows))
    function = te.create_prim_func([*rows, total])

    def uses_apx(llvm):
        code = tirx.build(function, Target(llvm)).inspect_source("s")
        return bool(re.search(r"%r(1[6-9]|2\d|3[01])\b", code))

    assert uses_apx({"kind": "llvm", "mtriple": X86, "mcpu": "diamondrapids"})
    assert not uses_apx(cpu_features.resolve("diamondrapids", X86))


def test_asking_for_a_feature_that_cannot_be_checked_is_refused():
    with pytest.raises(BitsweepError, match=r"Remove \+egpr"):
        cpu_features.resolve("haswell", X86, ["+egpr"])
