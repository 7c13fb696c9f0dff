"""A kind of sample, added by one file and one row: clips of sound, from WAV files."""

from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

from bitsweep.data.draw import draw_indices
from bitsweep.data.images.image_set import Entry, ImageSet, digest_of
from bitsweep.data.kinds import table
from bitsweep.data.kinds.kind import SampleKind, existing_paths
from bitsweep.data.samples import Samples
from bitsweep.graph.onnx_runtime import OnnxRuntime
from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.reference import predict_reference
from bitsweep.results.accuracy import Accuracy
from bitsweep.results.inputs import InputList
from bitsweep.support.errors import BitsweepError
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.data import export, inputs_for
from helpers.graphs import Builder
from helpers.predicting import draw, predicted, stand_in
from helpers.stored import write_result

LENGTH, PITCHES, CLIPS = 64, {"low": 3, "high": 11}, 20


class Clips(Samples):
    kind: str = "clip"
    items: tuple[str, ...] = ()
    full_scale: int

    def names(self):
        return list(self.items)

    def encode(self, model, indices):
        sounds = (wavfile.read(self.items[index])[1] / self.full_scale for index in indices)
        return [[np.resize(sound, model.inputs[0].shape).astype(np.float32)] for sound in sounds]


class ClipKind(SampleKind):
    """A clip's class is the name of its folder."""

    form, samples = "sounds", Clips

    def reads(self, path):
        return bool(path and clips_in(path))

    def survey(self, path, task, calibrates):
        return ImageSet(Path(path).name, tuple(map(Entry, clips_in(path))))

    def fits(self, request):
        return request.form == self.form

    def draw(self, request):
        clips = clips_in(request.split.path)
        drawn = [clips[index] for index in draw_indices(len(clips), request.split)]
        return InputList(
            model=request.model,
            samples=Clips(items=drawn, full_scale=2**15),
            row_labels=[list(PITCHES).index(Path(clip).parent.name) for clip in drawn],
            digest=digest_of(Path(clip).read_bytes() for clip in drawn),
        )

    def takes(self, library, raw):
        return raw[0].endswith(".wav")

    def from_raw(self, library, raw):
        clips = Clips(items=existing_paths(raw), full_scale=2**15)
        return InputList(model=library.model, samples=clips)


def clips_in(folder):
    return sorted(map(str, Path(folder).glob("*/*.wav")))


def tone(pitch):
    return np.sin(2 * np.pi * pitch * np.arange(LENGTH) / LENGTH)


def record(path, pitch, volume):
    path.parent.mkdir(parents=True, exist_ok=True)
    wavfile.write(path, 8000, (tone(pitch) * volume * 2**15).astype(np.int16))


@pytest.fixture(autouse=True)
def with_the_kind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "KINDS", [ClipKind(), *table.KINDS])
    for name, pitch in PITCHES.items():
        for index in range(CLIPS):
            record(Path(f"clips/{name}/{index}.wav"), pitch, volume=0.5 + index / 100)


@pytest.fixture
def model():
    g = Builder()
    filters = np.column_stack([tone(pitch) for pitch in PITCHES.values()])
    return export(g.model(g("MatMul", g.input(["N", LENGTH]), filters)), Path("m"))


def test_the_sweep_watches_its_files_and_keeps_other_kinds_apart():
    def fingerprint(*overrides):
        return resolve_sweep(["dataset.path=clips", *overrides]).splits["evaluation"].fingerprint

    before = fingerprint()
    assert fingerprint() == before
    record(Path("clips/low/new.wav"), 3, 0.5)
    assert fingerprint() != before
    with pytest.raises(BitsweepError, match=r"gives arrays, but dataset\.path sounds"):
        fingerprint("calibration.path=other.npz")


def test_its_samples_are_stored_drawn_apart_and_scored(model):
    path, info = model
    record(Path("clips/high/0.wav"), PITCHES["low"], 0.5)
    scored = inputs_for(info, path="clips")
    files = path, info.with_name("evaluation.json"), Path("reference.json"), Path("target.json")
    predict_reference(*files[:2], 1, files[2])
    write_result(files[3], {}, {"threads": 1, "cpu_flags": []})
    measure_accuracy(Artifact("onnxruntime", path, 3), *files, 1, Path("accuracy.json"))
    result = Accuracy.read(Path("accuracy.json"))
    assert result.top1 == 100 * (1 - 1 / (2 * CLIPS)) and list(result.scored) == scored.names
    splits = ("calibration", "evaluation")
    parts = [inputs_for(info, name, "clips", pooled=True).names for name in splits]
    assert all(parts) and sorted(parts[0] + parts[1]) == clips_in("clips")


def test_predict_encodes_it_as_the_sweep_does(model, monkeypatch, capsys):
    path, _ = model
    task = {"name": "classification", "classes": list(PITCHES)}
    checked = draw(path.parent, "check", "clips", task)
    library, batches = stand_in(path.parent, monkeypatch, OnnxRuntime(path, 1).run)
    lines = predicted(capsys, library, clip := checked.names[0])
    assert lines[:2] == [clip, f"  100.0%  {Path(clip).parent.name}"]
    np.testing.assert_array_equal(batches, [checked.sample(0)])
