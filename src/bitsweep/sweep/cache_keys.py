"""Snakemake does not look into imported code, so each rule takes a hash of it as a param."""

from __future__ import annotations

import hashlib
import importlib.util
import os
from functools import cache
from pathlib import Path

from bitsweep.files import fingerprint, installed_version
from bitsweep.user_code import imported_names

_PACKAGE = Path(__file__).resolve().parents[1]
_DISTRIBUTIONS = {
    "tvm": ("apache-tvm", "apache-tvm-ffi"),
    "ml_dtypes": ("ml-dtypes",),
    "PIL": ("pillow",),
    "onnxscript": ("onnxscript", "onnx-ir"),
    **{name: (name,) for name in ("numpy", "onnx", "onnxruntime", "openvino")},
    **{name: (name,) for name in ("timm", "torch", "torchvision", "matplotlib")},
    **{name: (name,) for name in ("transformers", "tokenizers")},
}
"""The libraries whose version can change a result, by the name that is imported."""


def code_key(module: str, portable: bool = False) -> str:
    """Covers a module of bitsweep, all that it imports, their data files, and the libraries.

    A `portable` key is the same for every installation of the same versions.
    """
    files, libraries = reached_from(module)
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(path.read_bytes())
    for name in sorted(libraries):
        digest.update(_library_state(name, portable).encode())
    return digest.hexdigest()[:16]


def kernel_code_key() -> str:
    """Changes with whatever can change the time of a tuning record's kernel."""
    modules = ("compiler.kernels.backends", "compiler.passes.schedule_generic")
    return "".join(code_key(module, portable=True)[:8] for module in modules)


def reached_from(module: str) -> tuple[set[Path], set[str]]:
    files: set[Path] = set()
    libraries: set[str] = set()
    waiting = [_file_of(module)]
    while waiting:
        if (path := waiting.pop()) in files:
            continue
        files.add(path)
        own, foreign = _imports(path)
        waiting += own
        libraries |= foreign
    return files, libraries


def _file_of(module: str) -> Path:
    return _PACKAGE.joinpath(*module.split(".")).with_suffix(".py")


@cache
def _imports(path: Path) -> tuple[list[Path], set[str]]:
    """A data file counts as imported by the neighbouring module that names it."""
    if path.suffix != ".py":
        return [], set()
    text = path.read_text(encoding="utf-8")
    modules = list(imported_names(text))
    own = [_file_of(m.removeprefix("bitsweep.")) for m in modules if m.startswith("bitsweep.")]
    data = [
        other
        for other in path.parent.iterdir()
        if other.suffix != ".py" and f'"{other.name}"' in text
    ]
    libraries = {module.partition(".")[0] for module in modules} & _DISTRIBUTIONS.keys()
    return [file for file in own + data if file.is_file()], libraries


@cache
def _library_state(name: str, portable: bool) -> str:
    state = [installed_version(distribution) or "absent" for distribution in _DISTRIBUTIONS[name]]
    spec = importlib.util.find_spec(name) if name == "tvm" and not portable else None
    if spec and spec.origin:
        # A TVM that the user rebuilt keeps its version number.
        package = Path(spec.origin).parent
        folders = [package / "lib", package.parents[1] / "build", package.parents[1] / "build/lib"]
        folders += map(Path, filter(None, os.environ.get("TVM_LIBRARY_PATH", "").split(":")))
        state += [fingerprint(file) for f in folders for file in sorted(f.glob("libtvm*.so"))]
    return " ".join(state)
