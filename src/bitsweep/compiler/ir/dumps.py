"""What dump_ir keeps: the graph after each phase, and each kernel's TIR and code."""

from collections.abc import Mapping
from pathlib import Path

import tvm
from tvm import relax, tirx

from bitsweep.support.files import write_text


def dump_module(module: tvm.IRModule, folder: Path, place: str) -> None:
    """Each kernel's file ends up with its last form."""
    graphs = []
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            graphs.append(function.script(name=name.name_hint))
        elif isinstance(function, tirx.PrimFunc) and place == "to_machine":
            write_text(folder / "kernels" / f"{name.name_hint}.tir", function.script())
    number = len(list(folder.glob("*.relax")))
    write_text(folder / f"{number:02}-{place}.relax", "\n\n".join(graphs))


def dump_code(code: Mapping[str, str], folder: Path, suffix: str) -> None:
    for name, text in code.items():
        write_text(folder / "kernels" / f"{name}{suffix}", text)
