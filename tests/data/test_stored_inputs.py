"""A split of each kind of sample, as format 1 stored it, gives the arrays that it gave then."""

from pathlib import Path

import numpy as np
import pytest

from bitsweep.data.inputs import Inputs
from bitsweep.results.inputs import DrawnInputs
from helpers.data import write_image

STORED = Path(__file__).parents[1] / "stored/format-1/data"
ENCODED = {
    "image": {"images/black.png": [0, 0, 0], "images/white.png": [1, 1, 1]},
    "array": {"row 0": [1, 2], "row 1": [3, 4]},
    "seeded": {"seed 805306368": [0, 1, 1, 0], "seed 805306369": [0, 1, 1, 1]},
    "text": {"texts.csv, line 2": [2, 3, 1, 1], "texts.csv, line 3": [4, 1, 1, 1]},
    "window": {"window 0": [2, 3, 4, 2], "window 1": [4, 4, 3, 2]},
}


@pytest.mark.parametrize("kind", ENCODED)
def test_a_stored_split_opens_and_is_stored_again(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for colour in ("black", "white"):
        write_image(Path(f"images/{colour}.png"), colour=colour)
    np.savez("rows.npz", x=np.float32([[1, 2], [3, 4]]))
    DrawnInputs.read(STORED / f"{kind}.json").write(Path("again.json"))
    for path in (STORED / f"{kind}.json", Path("again.json")):
        inputs = Inputs.read(path)
        [([batch], _)] = inputs.batches(2)
        assert inputs.samples.kind == kind
        assert dict(zip(inputs.names, batch.reshape(2, -1).tolist(), strict=True)) == ENCODED[kind]
