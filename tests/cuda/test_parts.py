"""A library whose kernels nvcc compiles in several parts."""

import struct

import numpy as np
import pytest

from bitsweep.compiler.emit.cuda import image
from bitsweep.runtimes.cuda import session
from bitsweep.runtimes.cuda.emulator import build_driver
from bitsweep.targets import nvcc
from bitsweep.targets.toolchain import run_tool
from helpers.compiling import Machine, context_of
from helpers.cuda import Emulated, needs_nvcc
from helpers.graphs import Builder, reference

HEADER, MAGIC = struct.Struct("<IHHQ"), 0xBA55ED50
STRICT_DRIVER = r"""
#include <dlfcn.h>
#include <cstring>
#include <string>
extern "C" int cuModuleLoadData(const char** module, const char* image) {
  return *module = image + 16, 0;
}
extern "C" int cuModuleGetFunction(void** found, const char* module, const char* name) {
  if (!strstr(module, (" " + std::string(name) + "(").c_str())) return 500;
  void* emulated = dlsym(dlopen(EMULATOR, RTLD_NOW), "cuModuleGetFunction");
  return ((int (*)(void**, const char*, const char*))emulated)(found, module, name);
}
"""
"""The emulator's driver, but that it finds a kernel only in the part that has its source."""


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(image, "KERNELS_IN_A_PART", 1)


def test_the_session_finds_each_kernel_in_its_part(monkeypatch):
    sources = []

    def source_as_image(source, _arch):
        sources.append(source)
        body = source.encode() + bytes(8 - len(source.encode()) % 8)
        return nvcc.Image(HEADER.pack(MAGIC, 1, HEADER.size, len(body)) + body, "")

    def strict_driver(program, folder):
        emulator, code = build_driver(program, folder), folder / "strict.cc"
        code.write_text(STRICT_DRIVER)
        options = ["-shared", "-fPIC", f'-DEMULATOR="{emulator}"', "-Wl,--no-as-needed"]
        run_tool(["g++", *options, code, emulator, "-ldl", "-o", folder / "strict.so"])
        return folder / "strict.so"

    monkeypatch.setattr(nvcc, "build_image", source_as_image)
    monkeypatch.setattr(session, "build_driver", strict_driver)
    rng, g = np.random.default_rng(0), Builder()
    x = rng.standard_normal((1, 32), np.float32)
    hidden = g("Sin", g("MatMul", g.input(x.shape), rng.normal(size=(32, 16))))
    model = g.model(g("MatMul", hidden, rng.normal(size=(16, 48))))
    np.testing.assert_allclose(Emulated(model)(x), reference(model, x)[0], atol=1e-3)
    assert len(sources) >= 3


@needs_nvcc
def test_nvccs_parts_lie_as_the_session_expects_and_are_made_once(tmp_path, monkeypatch):
    context = context_of(Machine(cuda="sm_80"))
    context.cache_folder, context.processes = tmp_path, 2
    kernels = [f'extern "C" __global__ void put{n}(int* x) {{ *x = {n}; }}' for n in (1, 2)]
    built, end = image.build_in_parts("", kernels, "sm_80", context), 0
    for number in (1, 2):
        magic, _, header_bytes, body_bytes = HEADER.unpack_from(built.fatbin, end)
        assert magic == MAGIC and end % 8 == 0 and f".entry put{number}" in built.ptx
        end += header_bytes + body_bytes
    assert end == len(built.fatbin)

    made = []
    monkeypatch.setattr(nvcc, "build_image", lambda source, _: made.append(source) or built)
    assert image.build_in_parts("", kernels, "sm_80", context) == built and not made
    image.build_in_parts("", [kernels[0], kernels[1].replace("*x", "x[1]")], "sm_80", context)
    assert len(made) == 1
    image.build_in_parts("", kernels, "sm_90", context)
    assert len(made) == 3
