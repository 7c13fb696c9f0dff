"""Tuning records outlive edits that do not reach a kernel, and releases."""

import json
import shutil
from pathlib import Path

import pytest

from bitsweep.sweep.workflow import cache_keys
from helpers.records import cpu_store

STORED = Path(__file__).parents[1] / "stored/format-1/tuning"


@pytest.mark.parametrize(
    ("edited", "matters"),
    [
        ("support/settings.py", False),
        ("compiler/settings.py", False),
        ("steplog.py", False),
        ("onnx", False),
        ("cpu/ops/direct.py", True),
        ("tvm", True),
    ],
)
def test_only_what_writes_kernels_sets_records_aside(monkeypatch, edited, matters):
    before, read, state = cache_keys.kernel_code_key(), Path.read_bytes, cache_keys._library_state
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * p.match(edited))
    monkeypatch.setattr(
        cache_keys, "_library_state", lambda name, *a: state(name, *a) + "new" * (name == edited)
    )
    assert (cache_keys.kernel_code_key() != before) == matters


def test_records_of_other_kernel_code_are_used_only_when_named_and_then_with_a_note(tmp_path):
    (file,) = shutil.copytree(STORED, tmp_path / "tuning").iterdir()
    first, *records = map(json.loads, file.read_text().splitlines())
    conditions = first["conditions"] | {"code": cache_keys.kernel_code_key()}
    store = cpu_store(tmp_path / "tuning", conditions)
    assert not store.all
    (note,) = store.consult([file], ["cpu", "target", "threads"])
    assert "measured with other kernel code" in note
    assert [each.seconds for each in store.all] == [each["seconds"] for each in records]
