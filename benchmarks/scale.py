"""How long the commands take: help, and a dry run and a report as the sweep grows.

python benchmarks/scale.py [COMBINATIONS ...]
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STORED = Path(__file__).resolve().parents[1] / "tests/stored/format-1/results/summary.json"
AXES = ["precisions=[fp32,fp16,int8,w4a8,w4g32]", "passes=[O1,O2,O3,tuned]", "batches=[1,2,4,8,16]"]
EACH_MODEL = 100


def seconds(folder: Path, *arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "bitsweep", *arguments], cwd=folder, check=True, capture_output=True
    )
    return time.perf_counter() - started


def dry_run(folder: Path, count: int) -> float:
    models = ",".join(f"timm:model{index}" for index in range(count // EACH_MODEL))
    overrides = [f"models=[{models}]", *AXES, "dataset=sample", f"max_combinations={count}"]
    return seconds(folder, "run", *overrides, "--", "--dry-run")


def report(folder: Path, count: int) -> float:
    """The stored sweep's rows, repeated under other models' names."""
    summary = json.loads(STORED.read_text())
    rows = summary["rows"]
    summary["rows"] = [{**rows[i % len(rows)], "model": f"m{i // len(rows)}"} for i in range(count)]
    (folder / "summary.json").write_text(json.dumps(summary))
    return seconds(folder, "report", ".")


def main() -> None:
    print(f"--help: {min(seconds(Path(), '--help') for _ in range(3)):.2f} s")
    for count in map(int, sys.argv[1:] or ["1000", "10000"]):
        with tempfile.TemporaryDirectory() as folder:
            times = dry_run(Path(folder), count), report(Path(folder), count)
        print(
            f"{count} combinations: dry run {times[0]:.1f} s, report {times[1]:.1f} s", flush=True
        )


if __name__ == "__main__":
    main()
