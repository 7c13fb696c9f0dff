"""Kills a small sweep at twenty seeded moments, and compares its end with an undisturbed one's.

python benchmarks/kills.py
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.sweeps import SMALL, kill_repeatedly, predictions, small_project, sweep

KILLS, LONGEST_SECONDS = 20, 20
FEWEST_RULES = 5
"""Kills that come faster than the first step ends would never get past it, and show nothing."""
ARGUMENTS = [*SMALL, "precisions=[fp32,int8]", "passes=[O1,O2,O3,tuned]", "tuning.trials=4"]
ARGUMENTS += ["baselines=[onnxruntime]"]


def answers(folder: Path) -> dict[Path, list[list[int]]]:
    sweep(folder, *ARGUMENTS)
    files = folder.glob("results/**/accuracy.json")
    return {file.relative_to(folder): predictions(file.parent) for file in files}


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        calm, killed = (small_project(Path(scratch, name)) for name in ("calm", "killed"))
        kills, redone = kill_repeatedly(killed, ARGUMENTS, KILLS, LONGEST_SECONDS)
        ended, expected = answers(killed), answers(calm)
    print(f"{len(kills)} kills met a running sweep, in: {', '.join(kills)}")
    print(f"finished outputs made again: {sorted(redone)}")
    print(f"{len(ended)} rows, with the same answers as without kills: {ended == expected}")
    is_thorough = len(kills) == KILLS and len({*kills} - {"none"}) >= FEWEST_RULES
    return int(not is_thorough or bool(redone) or ended != expected)


if __name__ == "__main__":
    sys.exit(main())
