"""Kills a small sweep at twenty seeded moments, and compares its end with an undisturbed one's.

If the sweep ends before the last kill, it is run again in a new folder for the rest.

python benchmarks/kills.py
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.sweeps import SMALL, kill_repeatedly, predictions, small_project, sweep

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
    kills, redone, ends = [], set(), []
    with tempfile.TemporaryDirectory() as scratch:
        expected = answers(small_project(Path(scratch, "calm")))
        while left := KILLS - len(kills):
            seed = len(ends)
            folder = small_project(Path(scratch, f"killed{seed}"))
            met, again = kill_repeatedly(folder, ARGUMENTS, left, LONGEST_SECONDS, seed)
            kills += met
            redone |= again
            ends.append(answers(folder))
    is_same = all(end == expected for end in ends)
    print(f"{len(kills)} kills of {len(ends)} sweeps, in: {', '.join(kills)}")
    print(f"finished outputs made again: {sorted(redone)}")
    print(f"{len(expected)} rows, with the same answers as without kills: {is_same}")
    is_thorough = len({*kills} - {"none"}) >= FEWEST_RULES
    return int(not is_thorough or bool(redone) or not is_same)


if __name__ == "__main__":
    sys.exit(main())
