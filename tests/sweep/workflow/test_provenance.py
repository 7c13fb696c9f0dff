"""Which rows of earlier sweeps still hold."""

from pathlib import Path

import pytest

from bitsweep.report.summary import collect, still_valid
from bitsweep.support.stamps import stamp
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.workflow import paths
from bitsweep.sweep.workflow.provenance import earlier_rows, record
from helpers.rows import finished_row

AXES = ["passes=[O3]", "baselines=[]", "precisions=[fp32]"]


@pytest.fixture(autouse=True)
def earlier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(paths.FROZEN_SWEEPS).mkdir(parents=True)
    precision = resolve_sweep(AXES).precision("fp16", "resnet18")
    row = finished_row("resnet18", "fp16", statistics=precision.statistics)
    Path("mine.py").write_text("1")
    for step in row.steps():
        stamp(row.path(step.log), ["mine.py"] * (step == paths.EXPORT))
    record(row, "key")
    return row


def weighed(*overrides, key="key", lines=()):
    rows = earlier_rows(resolve_sweep([*AXES, *overrides]), lambda _: key)
    return [line.precision for line in still_valid(rows, lines)]


def test_a_row_holds_under_its_own_key():
    assert weighed() == ["fp16"] and weighed(key="another") == []


@pytest.mark.parametrize(
    "override", ["models=[resnet50]", "targets=[avx2]", "batches=[2]", "precisions=[fp16]"]
)
def test_it_is_left_out_of_a_sweep_that_is_about_others_or_has_it(override):
    assert weighed(override) == []


@pytest.mark.parametrize(
    "file", [paths.COMPILE.output, paths.EXPORT.output, paths.PROVENANCE, "mine.py"]
)
def test_a_changed_file_excludes_it(earlier, file):
    Path(earlier.path(file)).write_text("changed")
    assert weighed() == []


def test_other_hardware_excludes_it(earlier):
    (line,) = collect([earlier])
    assert weighed(lines=[line]) == ["fp16"]
    line.hardware = line.hardware.model_copy(update={"cpu_id": "another"})
    assert weighed(lines=[line]) == []
