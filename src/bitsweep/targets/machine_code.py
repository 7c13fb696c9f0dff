"""Each kernel's code in a compiled library, and the instructions that tell how it computes."""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from bitsweep.support.errors import BitsweepError
from bitsweep.targets.toolchain import run_tool

_SYMBOL = re.compile(r"^[0-9a-f]+ <(.+)>:$")
_PTX_ENTRY = re.compile(r"\.entry (\w+)\(")
_TELLING = re.compile(
    r"\b(tdpbusd|tdpbsud|tdpbf16ps"
    r"|vpdpbusd|vpdpwssd|v?pmaddubsw|v?pmaddwd|vdpbf16ps|vpopcnt[dq]|vfmadd|v?mulps|v?pmulld"
    r"|[su]dot|usdot|[su]mmla|usmmla|smull|smlal|fmla|vcnt|vpadal|vmull|vfma|vmla|dp4a|wgmma(?=\.mma)|(?<!\.)mma|fma(?=\.rn))"
)


def telling_instructions(code: str) -> dict[str, int]:
    return dict(Counter(_TELLING.findall(code)).most_common())


def assembly(library: Path, linker: str, kernels: Collection[str]) -> dict[str, str]:
    """A kernel's helper functions follow it in the file, and count as its own."""
    objdump = linker.removesuffix("g++") + "objdump" if linker.endswith("g++") else "objdump"
    if not shutil.which(objdump):
        raise BitsweepError(f"{objdump} is missing. Install binutils for the target.")
    lines, owner = defaultdict(list), ""
    for line in run_tool(
        [objdump, "-d", "--no-show-raw-insn", "-j", ".text", library.resolve()]
    ).splitlines():
        if match := _SYMBOL.match(line):
            name = match[1].removeprefix("__tvm_ffi_").removesuffix("_compute_")
            owner = (
                name if name in kernels else owner if "lambda" in name or "compute" in name else ""
            )
        lines[owner].append(line)
    return {name: "\n".join(lines[name]) + "\n" for name in kernels if name in lines}


def ptx_listing(ptx: str, launchers: Mapping[str, str]) -> dict[str, str]:
    """By function. `launchers` names the one that launches each kernel."""
    lines, owner = defaultdict(list), None
    for line in ptx.splitlines():
        if match := _PTX_ENTRY.search(line):
            owner = launchers.get(match[1])
        lines[owner].append(line)
    return {name: "\n".join(code) + "\n" for name, code in lines.items() if name}
