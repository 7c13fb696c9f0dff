"""Runs a graph's kernels under QEMU from a small C program, as 32-bit Arm has no TVM runtime."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import tirx

from bitsweep.compiler.ir.graph import Graph, dtype_of, op_name, shape_of
from bitsweep.compiler.pipeline import lower_operators, plan_kernels
from bitsweep.targets.hardware import architecture_of
from bitsweep.targets.machine_code import assembly
from bitsweep.targets.settings import Target
from bitsweep.targets.toolchain import linker_of
from helpers.compiling import Machine, chosen_context, imported

TARGETS = {
    "cortex-a72": ("aarch64-linux-gnu", "cortex-a72"),
    "neoverse-n1": ("aarch64-linux-gnu", "neoverse-n1"),
    "neoverse-v1": ("aarch64-linux-gnu", "max"),
    "cortex-a7": ("armv7a-linux-gnueabihf", "cortex-a7"),
}
_FFI = Path(tvm.__file__).parents[1] / "tvm_ffi/include"
_HARNESS = """
#include <tvm/ffi/c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef struct {{ void* handle; int32_t tasks; }} Group;
extern "C" {{
extern void *__TVMBackendParallelLaunch, *__TVMBackendAllocWorkspace, *__TVMBackendFreeWorkspace;
void TVMFFIErrorSetRaisedFromCStrParts(const char*, const char** parts, int32_t count) {{
  for (int i = 0; i < count; i++) fputs(parts[i], stderr);
}}
{declarations}
}}
__attribute__((weak)) void *__TVMBackendParallelLaunch, *__TVMBackendAllocWorkspace,
    *__TVMBackendFreeWorkspace;
int launch(int (*task)(int, Group*, void*), void* data, int) {{
  Group group = {{0, 1}};
  return task(0, &group, data);
}}
void* allocate(int, int, uint64_t size, int, int) {{
  return memset(aligned_alloc(64, size / 64 * 64 + 64), 77, size);
}}
int release(int, int, void*) {{ return 0; }}
TVMFFIAny tensor(int rank, const int64_t* shape, DLDataType type, size_t size, bool is_read) {{
  DLTensor* own = new DLTensor{{allocate(0, 0, size, 0, 0), {{kDLCPU, 0}}, rank, type}};
  own->shape = (int64_t*)shape;
  if (is_read && fread(own->data, 1, size, stdin) != size) exit(2);
  TVMFFIAny any = {{}};
  any.type_index = kTVMFFIDLTensorPtr;
  any.v_ptr = own;
  return any;
}}
int main() {{
  __TVMBackendParallelLaunch = (void*)launch;
  __TVMBackendAllocWorkspace = (void*)allocate;
  __TVMBackendFreeWorkspace = (void*)release;
  TVMFFIAny result = {{}};
{body}
}}
"""


def require_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not installed")


def run_on_arm(cpu, model, x, folder, choose=None):
    """The result and the assembly. The graph must be made of our kernels alone."""
    triple, emulated = TARGETS[cpu]
    linker, qemu = linker_of(Target(cpu=cpu, triple=triple)), f"qemu-{architecture_of(triple)}"
    require_programs(linker, qemu)
    module = imported(model)
    context = chosen_context(module, Machine(cpu, triple=triple), "tuned", choose)
    module = lower_operators(plan_kernels(module, context), context)
    graph, names, lines, data, functions = Graph(module), {}, [], [], {}

    def declare(value, array=None):
        name, shape, dtype = f"t{len(lines)}", shape_of(value), tvm.DataType(dtype_of(value))
        size, sizes = int(np.prod(shape)) * dtype.itemsize, ", ".join(map(str, shape))
        kind = f"{{{int(dtype.type_code)}, {dtype.bits}, 1}}"
        lines.append(
            f"static int64_t {name}s[] = {{{sizes}}};"
            f"auto {name} = tensor({len(shape)}, {name}s, {kind}, {size}, "
            f"{int(array is not None)});"
        )
        data.append(b"" if array is None else array.tobytes())
        names[value] = name
        return name, size

    declare(module["main"].params[0], x)
    for var, call in graph.calls():
        name, size = declare(var)
        if op_name(call) == "reshape":
            lines.append(
                f"((DLTensor*){name}.v_ptr)->data = ((DLTensor*){names[call.args[0]]}.v_ptr)->data;"
            )
            continue
        function = call.args[0].name_hint
        functions[function] = module[function].with_attr("global_symbol", function)
        given = [
            names.get(each) or declare(each, each.value.numpy())[0] for each in call.args[1].fields
        ]
        lines.append(
            f"{{ TVMFFIAny all[] = {{{', '.join([*given, name])}}};"
            f"if (__tvm_ffi_{function}(0, all, {len(given) + 1}, &result)) return 1; }}"
        )
    lines.append(f"fwrite(((DLTensor*){name}.v_ptr)->data, 1, {size}, stdout);")
    declarations = "".join(
        f"int __tvm_ffi_{f}(void*, TVMFFIAny*, int, TVMFFIAny*);" for f in functions
    )
    (folder / "main.cc").write_text(
        _HARNESS.format(declarations=declarations, body="\n".join(lines))
    )
    tirx.build(tvm.IRModule(functions), context.target).write_to_file(str(folder / "kernels.o"))
    link = [linker, "-static", f"-I{_FFI}", "main.cc", "kernels.o", "-o", "program"]
    subprocess.run(link, cwd=folder, check=True)
    command = [qemu, "-cpu", emulated, folder / "program"]
    output = subprocess.run(
        command, input=b"".join(data), stdout=subprocess.PIPE, check=True
    ).stdout
    code = "".join(assembly(folder / "kernels.o", linker, functions).values())
    return np.frombuffer(output, dtype_of(var)).reshape(shape_of(var)), code
