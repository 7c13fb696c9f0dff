"""Gives `bitsweep run` each kind of oversize input, under a cap on its memory.

python benchmarks/limits.py [CASE ...]

A refusal must name its limit in one line. An image that is read goes through the float model, in a
folder where the model is exported already. It fails if a case ends otherwise or passes the time.
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from common import print_row
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.endless_yaml import ENDLESS

CAP_BYTES, MOST_SECONDS = 4 * 10**9, 10
_EXPORTED, _ANSWERS = "results/models/net/model.onnx", "results/data/net/reference.json"


class _Case(NamedTuple):
    """`printed` must be among what the command prints."""

    write: Callable[[Path], object] | None
    arguments: list[str]
    status: int
    printed: str


def _write_image(name: str, size: tuple[int, int], folder: Path) -> None:
    (folder / "images").mkdir()
    image = Image.linear_gradient("L").resize(size).convert("RGB")
    for use in ("calibrated", "scored"):
        image.save(folder / "images" / f"{use}-{name}")


def _write_target(text: str, folder: Path) -> None:
    (folder / "config/target").mkdir(parents=True)
    (folder / "config/target/mine.yaml").write_text(text)


def _write_model(path: Path, side: int | str) -> None:
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], strides=[8, 8]),
        helper.make_node("GlobalAveragePool", ["c"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 3, side, side])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", 8, 1, 1])],
        [numpy_helper.from_array(np.random.default_rng(0).random((8, 3, 3, 3), "float32"), "w")],
    )
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def _cases() -> dict[str, _Case]:
    def image(name: str, size: tuple[int, int], status: int, printed: str) -> _Case:
        arguments = ["dataset.path=images", "--", _ANSWERS]
        return _Case(partial(_write_image, name, size), arguments, status, printed)

    huge = ["models=[open.onnx]", "+shapes.open.x=[1,3,100000,100000]"]
    cases = {
        "png-12000x1": image("a.png", (12000, 1), 0, "rule reference"),
        "jpeg-200-megapixels": image("a.jpg", (16320, 12240), 0, "rule reference"),
        "jpeg-300-megapixels": image("a.jpg", (20000, 15000), 2, "250 megapixels"),
        "batch-100000": _Case(None, ["batches=[100000]"], 2, "65,536"),
        "batch-60000": _Case(None, ["batches=[60000]"], 2, "268,435,456"),
        "input-100000x100000": _Case(None, huge, 2, "268,435,456"),
    }
    for name, (text, limit) in ENDLESS.items():
        write = partial(_write_target, text)
        cases[f"yaml-{name}"] = _Case(write, ["targets=[mine]"], 2, limit)
        cases[f"yaml-{name}-unused"] = _Case(write, ["--", "--dry-run"], 0, limit)
    return cases


def _run(folder: Path, arguments: list[str]) -> tuple[int, str, float, resource.struct_rusage]:
    """The usage is of the command and its jobs: their CPU time, and the largest one's memory."""
    command = [sys.executable, "-m", "bitsweep", "run", "models=[net.onnx]", *arguments]
    cap = partial(resource.setrlimit, resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    started = time.monotonic()
    with (folder / "output.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, preexec_fn=cap)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    printed = (folder / "output.log").read_text()
    return process.returncode, printed, time.monotonic() - started, usage


def _holds(name: str, case: _Case, folder: Path) -> bool:
    _write_model(folder / "net.onnx", 224)
    _write_model(folder / "open.onnx", "side")
    if case.write:
        # A child's peak memory starts from its parent's, so this process must stay small.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(case.write, folder).result()
    if not case.status and _ANSWERS in case.arguments:
        _run(folder, [*case.arguments[:-1], _EXPORTED])
    status, printed, seconds, usage = _run(folder, case.arguments)
    is_right = status == case.status and case.printed in printed and "Traceback" not in printed
    is_right &= not status or len(printed.splitlines()) == 1
    ending = {0: "read", 2: "refused"}[status] if is_right else "wrong"
    print_row(name, ending, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1000)
    if not is_right:
        print(printed[-2000:], file=sys.stderr)
    return is_right and seconds <= MOST_SECONDS


def main() -> int:
    cases = _cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(cases))
    names = parser.parse_args().names or list(cases)
    if unknown := set(names) - set(cases):
        parser.error(f"{min(unknown)} is none of: {', '.join(cases)}")
    print_row("input", "ending", "seconds", "CPU seconds", "peak MB")
    print_row(*["---"] * 5)
    held = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            held.append(_holds(name, cases[name], Path(folder)))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
