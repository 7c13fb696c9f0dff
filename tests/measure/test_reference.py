"""What the reference keeps serves every row, and changes no score."""

import numpy as np
import onnx
import pytest

from bitsweep.data.inputs import Inputs
from bitsweep.measure import reference
from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.results.accuracy import Accuracy, Reference
from helpers.data import export, inputs_for, write_listed
from helpers.graphs import Builder
from helpers.stored import write_result

IMAGES, SIDE = 7, 8


def filtered(noise=0.0, mixes_rows=False):
    g, rng = Builder(), np.random.default_rng(0)
    weights = rng.normal(size=(2, 3, 1, 1)) + noise * rng.normal(size=(2, 3, 1, 1))
    y = g("Conv", g.input(["N", 3, SIDE, SIDE]), weights)
    return g.model(g("Softmax", y, axis=0) if mixes_rows else y)


class Sweep:
    def __init__(self, folder):
        self.folder, self.row = folder, folder / "row.onnx"
        self.float, info = export(filtered(), folder)
        inputs_for(info, path=write_listed(folder / "images", range(IMAGES)))
        self.inputs, self.reference = folder / "evaluation.json", folder / "reference.json"
        onnx.save(filtered(0.01), self.row)
        write_result(folder / "target.json", {}, {"threads": 1, "cpu_flags": []})

    def predict(self):
        reference.predict_reference(self.float, self.inputs, 2, self.reference)
        return Reference.read(self.reference)

    def score(self, path, batch):
        files = self.float, self.inputs, self.reference, self.folder / "target.json"
        measure_accuracy(Artifact("onnxruntime", path, batch), *files, 1, self.folder / "a.json")
        return Accuracy.read(self.folder / "a.json")


@pytest.fixture
def sweep(tmp_path):
    return Sweep(tmp_path)


@pytest.mark.parametrize("batch", [1, 3])
def test_scores_are_the_same_however_much_is_kept(sweep, monkeypatch, batch):
    scores, kept = [], []
    for room in (0, IMAGES * 3 * SIDE**2, 2**20):
        monkeypatch.setattr(reference, "_MOST_BYTES", room)
        result = sweep.predict()
        kept.append((result.has_pixels, len(result.output_offsets)))
        scores.append(sweep.score(sweep.row, batch).snr_db)
    assert kept == [(False, 0), (True, 2), (True, IMAGES)]
    assert 20 < scores[0] < 60 and scores == pytest.approx([scores[0]] * 3, abs=1e-3)


def test_no_row_decodes_an_image_or_opens_the_float_model_again(sweep, monkeypatch):
    sweep.predict()
    monkeypatch.setattr("bitsweep.data.images.decoding.decode", None)
    sweep.float.write_text("opening this would fail")
    assert sweep.score(sweep.row, 1).snr_db > 20
    baseline = sweep.score(sweep.float, 1)
    assert (baseline.images, baseline.snr_db, baseline.is_broken) == (IMAGES, None, False)


def test_prepared_images_are_the_decoded_ones(sweep):
    inputs = Inputs.read(sweep.inputs)
    prepared = reference.prepared(inputs, sweep.predict(), sweep.reference)
    odd = [some.only(lambda index: index % 2).batch_of(range(3))[0] for some in (inputs, prepared)]
    np.testing.assert_array_equal(*odd, strict=True)


def test_a_model_that_mixes_a_batchs_rows_is_run_on_each_batch(sweep):
    for path in (sweep.float, sweep.row):
        onnx.save(filtered(mixes_rows=True), path)
    sweep.predict()
    assert sweep.score(sweep.row, 2).snr_db is None
