"""Times our libraries against ONNX Runtime and OpenVINO, in alternating rounds.

    python benchmarks/side_by_side.py experiment=speed

Takes a sweep's overrides, and first builds what is missing under ./results. Each runtime has a
process of its own, which is stopped while another runs. The libraries are only compiled: a sweep
with the same overrides verifies them.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
from collections import defaultdict
from pathlib import Path

from common import build, print_row, sample_inputs

from bitsweep.measure.artifact import Artifact
from bitsweep.measure.settings import Latency
from bitsweep.measure.timing import Timing
from bitsweep.measure.together import time_in_turns
from bitsweep.measure.worker import WorkerError
from bitsweep.results.compilation import Compilation
from bitsweep.results.library import read_info
from bitsweep.runtimes.instrument import time_native_calls
from bitsweep.support.errors import BitsweepError
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow import paths
from bitsweep.targets.hardware import describe_hardware

RIVALS = ("onnxruntime", "openvino")
_SECONDS_PER_ROUND = 0.2


def files_of(row: Row) -> list[str]:
    """A rival is given both quantizers' files, and the faster counts."""
    if row.runtime in RIVALS and row.family == "int8":
        return [row.path(step.output) for step in (paths.QUANTIZE_BASELINE, paths.QUANTIZE)]
    return [row.artifact_file()]


def measure(
    rows: list[Row], threads: int, latency: Latency, notes: list[str], streams: int = 1
) -> dict[Row, Timing]:
    """A file that a rival cannot run is left out, with a note."""
    entries = [
        (row, Artifact(row.runner, Path(file), row.batch)) for row in rows for file in files_of(row)
    ]
    while True:
        artifacts = [artifact for _, artifact in entries]
        try:
            timings = time_in_turns(artifacts, sample_inputs(rows[0]), threads, latency, streams)
            break
        except WorkerError as error:
            if entries.pop(artifacts.index(error.artifact))[0].runtime not in RIVALS:
                raise
            notes.append(str(error))
    fastest: dict[Row, Timing] = {}
    for (row, artifact), timing in zip(entries, timings, strict=True):
        if row in fastest:
            gain = timing.speedup_over(fastest[row])
            notes.append(
                f"{row.runtime} runs {artifact.path} {gain:.2f}x as fast as the other file"
            )
        if row not in fastest or timing.speedup_over(fastest[row]) > 1:
            fastest[row] = timing
    return fastest


def generic_share(row: Row, threads: int) -> str:
    """Of its time, in operators that have no kernel of ours."""
    path = Path(row.artifact_file())
    if not (program := read_info(path).program):
        return ""
    library = Artifact("tvm", path, row.batch).open(threads)
    times = time_native_calls(
        library, program.main.functions, sample_inputs(row), _SECONDS_PER_ROUND
    )
    functions = Compilation.read(Path(row.path(paths.COMPILE_RESULT))).functions
    generic = (times.get(name, []) for name, work in functions.items() if work.kind == "generic")
    return f"{100 * sum(map(sum, generic)) / sum(map(sum, times.values())):.1f}%"


def report(row: Row, timings: dict[Row, Timing], peers: tuple[str, ...], threads: int) -> float:
    """Print a library's line, and return its ratio to the faster rival."""
    ours = timings[row]
    same = {
        r.runtime: t for r, t in timings.items() if r.is_baseline and r.precision == row.precision
    }
    ratio = min(ours.speedup_over(same[name]) for name in RIVALS if name in same)
    floats = [t for r, t in timings.items() if r.passes == row.passes and not r.is_quantized]
    print_row(
        *(row.model, row.batch, threads, row.precision, row.passes),
        ours.statistics()["median_ms"],
        *(same[name].statistics()["median_ms"] if name in same else "" for name in peers),
        ratio,
        ours.speedup_over(floats[0]) if floats and row.is_quantized else "",
        generic_share(row, threads),
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--torch", action="store_true", help="time torch too")
    parser.add_argument("--inductor", action="store_true", help="time TorchInductor too")
    parser.add_argument("--avx2", action="store_true", help="hold both us and OpenVINO to AVX2")
    arguments = parser.parse_intermixed_args()
    peers = (*RIVALS, *["torch"] * arguments.torch, *["inductor"] * arguments.inductor)
    if arguments.avx2:
        # ONNX Runtime has no such switch.
        peers, os.environ["ONEDNN_MAX_CPU_ISA"] = ("openvino",), "AVX2"
        arguments.overrides.append("targets=[avx2]")
    overrides = [*arguments.overrides, f"baselines=[{','.join(peers)}]"]
    sweep = resolve_sweep(overrides)
    rows = [row for row in sweep.rows() if not row.unsupported]
    if not (arguments.avx2 or all(row.is_host for row in rows)):
        raise SystemExit("The peers use all of this CPU, so give only targets with `cpu: host`.")
    build(overrides, (file for row in rows for file in files_of(row) + row.files(paths.CHECK)))

    print(f"{describe_hardware().cpu}; times in ms; ratio is against the faster rival\n")
    headings = ["model", "batch", "threads", "precision", "passes", "bitsweep", *peers]
    headings += ["ratio", "against our float", "without a kernel"]
    print_row(*headings)
    print_row(*["---"] * len(headings))
    ratios, notes = defaultdict(list), []
    latency = Latency(rounds=arguments.rounds, seconds=_SECONDS_PER_ROUND * arguments.rounds)
    for (_, target, _), group in itertools.groupby(rows, lambda r: (r.model, r.target, r.batch)):
        threads = sweep.target(target).threads or sweep.threads
        timings = measure(list(group), threads, latency, notes)
        for row in (row for row in timings if not row.is_baseline):
            ratios[row.precision, row.passes].append(report(row, timings, peers, threads))
    print()
    for (precision, passes), each in ratios.items():
        mean = statistics.geometric_mean(each)
        print(f"{precision}, {passes}: geometric mean {mean:.2f}, lowest {min(each):.2f}")
    print(*notes, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except BitsweepError as error:
        raise SystemExit(str(error)) from None
