"""Whole runs of a small sweep. The tests share one folder and leave it as they found it."""

import base64
import fcntl
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from bitsweep.data.inputs import Inputs
from bitsweep.sweep.config.config_files import bundle_root
from helpers.data import write_listed
from helpers.graphs import Builder, residual_network
from helpers.precisions import quantized
from helpers.sweeps import QUICK, SMALL, jobs, predictions, run, small_project, summary

pytestmark = pytest.mark.xdist_group("sweep")

MODEL = "my <b>net's é"
IMAGES = "x/b=1, c (1)"
RUN = f"results/runs/{MODEL}/host/int8/tuned/b2"
SETTINGS = [
    f"models=[{MODEL}.onnx]",
    "batches=[2]",
    "tuning.trials=3",
    "latency.rounds=2",
    "latency.seconds=0.05",
    "calibration.count=2",
    f'dataset.path="{IMAGES}"',
]
REPORTING = {"summary": 1, "report": 1}


def bitsweep(folder, *arguments):
    return run(folder, "bitsweep", "run", *SETTINGS, *arguments)


def snakemake(folder, *options, overrides=()):
    config = "overrides=" + " ".join([*SETTINGS, *overrides])
    snakefile = bundle_root() / "Snakefile"
    return run(folder, "snakemake", *options, "--cores", 8, "-s", snakefile, "--config", config)


def planned(folder, *options, overrides=()):
    result = snakemake(folder, *options, "--dry-run", overrides=overrides)
    assert result.returncode == 0, result.stdout
    return jobs(result)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    onnx.save(residual_network(), folder / f"{MODEL}.onnx")
    write_listed(folder / IMAGES, range(41))
    result = bitsweep(folder, "--", "--jobs", 8)
    assert result.returncode == 0, result.stdout
    return folder, result.stdout


@pytest.fixture
def folder(first_run):
    return first_run[0]


def test_every_row_is_measured_and_shown(first_run):
    folder, output = first_run
    rows = summary(folder)
    assert [(row["precision"], row["runtime"], row["status"]) for row in rows] == [
        (precision, runtime, "ok")
        for precision in ("fp32", "int8")
        for runtime in ("tvm", "onnxruntime")
    ]
    for row in rows:
        times = [float(row[f"latency_{name}_ms"]) for name in ("min", "median", "p90", "max")]
        assert times == sorted(times) and row["images"] == "37"
        assert all(row[name] for name in ("speedup", "top1", "top5", "size_mb", "peak_memory_mb"))
    assert (rows[0]["agreement"], rows[2]["integer_share"]) == ("100", "100")
    assert re.search(rf"{MODEL} +host +int8 +tuned +2 +ok", output)
    assert "37/37 scored, top-1" in output
    assert "data:image/svg" in (folder / "results/report.html").read_text()
    assert float(rows[0]["roofline_share"]) > 0 and not rows[1]["roofline_share"]
    assert "chosen by measurement" in (folder / RUN / "compile.log").read_text()


def test_one_job_timed_all_of_the_models_rows(folder):
    logs = [path.read_text() for path in folder.glob("results/*/*/host/*/*/b2/latency.log")]
    assert sorted("timed together" in text for text in logs) == [False, True, True, True]


def test_the_report_has_the_seconds_of_each_step(folder):
    steps = json.loads((folder / "results/summary.json").read_text())["steps"]
    logs = {
        str(path.relative_to(folder / "results")) for path in folder.glob("results/runs/**/*.log")
    }
    assert logs and logs <= {f"{step['step']}.log" for step in steps}
    page = (folder / "results/report.html").read_text()
    for step in steps:
        assert step["seconds"] > 0 and f": {step['seconds']:.1f} s, and " in page


def test_nothing_ran_beside_a_timing(first_run):
    started = r"^(?:local)?rule (\w+):\n(?:    .*\n)*?    jobid: (\d+)"
    running, timed = {}, 0
    for rule, job, finished in re.findall(
        rf"{started}|^Finished jobid: (\d+)", first_run[1], re.MULTILINE
    ):
        running.pop(finished) if finished else running.update({job: rule})
        if {"latency", "tune", "probe", "profile"} & {*running.values()}:
            assert len(running) == 1, running
            timed += 1
    assert timed == 9


def test_a_second_run_has_no_job_by_either_command(folder):
    result = snakemake(folder)
    assert result.returncode == 0 and "Nothing to be done" in result.stdout
    result = run(folder, "bitsweep", "run", *SETTINGS[::-1])
    assert "Nothing to be done" in result.stdout and "results/summary.csv" in result.stdout


def test_the_library_runs_with_only_tvm_and_numpy(folder):
    script = f"""
import sys
sys.modules.update(bitsweep=None, onnxruntime=None, torch=None)
import numpy as np, tvm
from tvm import relax
vm = relax.VirtualMachine(tvm.runtime.load_module("{folder / RUN}/model.so"), tvm.cpu())
np.save("scores", vm["main"](tvm.runtime.tensor(np.load("images.npy"))).numpy())
"""
    inputs = Inputs.read(folder / f"results/data/{MODEL}/evaluation.json")
    np.save(folder / "images", next(inputs.batches(2))[0][0])
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    predictions = json.loads((folder / RUN / "accuracy.json").read_text())["predictions"]
    assert np.argsort(-np.load(folder / "scores.npy"))[:, :5].tolist() == predictions[:2]


def test_one_result_file_builds_only_its_combination(folder):
    wanted = RUN.replace("tuned", "O2") + "/latency.json"
    assert planned(folder, wanted) == {"compile": 1, "describe": 1, "verify": 1, "latency": 1}


def test_forcing_a_result_reruns_only_it_and_the_report(folder):
    result = snakemake(folder, "--forcerun", f"{RUN}/latency.json")
    assert result.returncode == 0 and jobs(result) == {"latency": 1, **REPORTING}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("dataset.limit=9", {"preprocess": 1, "reference": 1, "accuracy": 4}),
        ("latency.rounds=3", {"latency": 4}),
        ("baselines=[]", {}),
        (
            "precisions=[fp32,int8,w4a8]",
            {"quantize": 1, "tune": 1, "compile": 1, "describe": 1, "verify": 1, "profile": 1}
            | {"calibrate": 1, "latency": 2, "accuracy": 2},
        ),
        (
            "precisions=[fp32,int8,int16]",
            {"quantize": 1, "tune": 1, "compile": 1, "describe": 1, "verify": 1, "profile": 1}
            | {"latency": 2, "accuracy": 2},
        ),
        (
            "passes=[tuned,O1]",
            {"compile": 2, "describe": 2, "verify": 2, "profile": 2, "latency": 2, "accuracy": 2},
        ),
        (
            "calibration.count=3",
            {
                "preprocess": 1,
                "calibrate": 1,
                "quantize": 1,
                "quantize_for_onnxruntime": 1,
                "tune": 1,
            }
            | {"compile": 1, "describe": 1, "verify": 1, "profile": 1, "latency": 2, "accuracy": 2},
        ),
    ],
)
def test_a_setting_reruns_only_what_depends_on_it(folder, override, expected):
    assert planned(folder, overrides=[override]) == {**expected, **REPORTING}


def test_a_replaced_model_or_image_is_noticed(folder):
    for path, rule in ((f"{MODEL}.onnx", "export"), (f"{IMAGES}/image3.JPEG", "reference")):
        original = (folder / path).rename(folder / "kept")
        (folder / path).write_bytes(original.read_bytes())
        try:
            assert planned(folder)[rule] == 1
        finally:
            original.replace(folder / path)


def test_a_missing_step_is_redone_even_if_old_results_follow_it(folder):
    path = folder / f"results/models/{MODEL}/int8/model.onnx"
    kept = path.rename(folder / "kept")
    try:
        assert planned(folder)["quantize"] == planned(folder)["accuracy"] == 1
    finally:
        kept.rename(path)


@pytest.mark.parametrize(
    ("file", "steps", "damage"),
    [
        ("model.so", ["describe"], lambda data: data[:9000]),
        ("model.so", ["describe"], lambda data: data[::-1]),
        ("model.code", ["compile", "describe"], lambda data: data[::-1]),
    ],
)
def test_a_damaged_library_is_built_again_whatever_its_time_says(folder, file, steps, damage):
    path = folder / RUN / file
    kept = path.rename(folder / "kept")
    path.write_bytes(damage(kept.read_bytes()))
    shutil.copystat(kept, path)
    try:
        rules = dict.fromkeys([*steps, "verify", "profile", "latency", "accuracy"], 1)
        assert planned(folder) == {**rules, **REPORTING}
    finally:
        kept.replace(path)


def test_a_result_whose_settings_are_no_longer_known_is_redone(folder):
    key = base64.urlsafe_b64encode(f"{RUN}/accuracy.json".encode()).decode()
    record = folder / ".snakemake/metadata" / key
    kept = record.rename(folder / "kept")
    try:
        assert planned(folder) == {"accuracy": 1, **REPORTING}
    finally:
        kept.rename(record)


def test_timing_and_tuning_take_every_core(folder):
    output = snakemake(folder, "--dry-run", "--forceall").stdout
    blocks = re.findall(
        r"^rule (?:latency|tune|probe|profile):\n(?:    .*\n)+", output, re.MULTILINE
    )
    assert len(blocks) == 9 and all("threads: 8" in block for block in blocks)


def test_planning_reads_each_script_once_however_many_jobs_use_it(tmp_path):
    (small_project(tmp_path) / "watched.py").write_text("""
from snakemake import cli, script

read = script.get_source
script.get_source = lambda path, *rest: print("reads", path) or read(path, *rest)
cli.main()
""")
    overrides = " ".join([*SMALL, "passes=[O1,O2,O3]"])
    options = ["--dry-run", "--snakefile", bundle_root() / "Snakefile"]
    result = run(tmp_path, "watched", *options, "--config", f"overrides={overrides}")
    assert result.returncode == 0 and jobs(result)["compile"] == 3, result.stdout
    scripts = re.findall(r"^reads (.+)", result.stdout, re.MULTILINE)
    assert len(scripts) == len({*scripts}) == len(jobs(result))


def test_a_second_sweep_in_the_folder_is_told_of_the_first(folder):
    with (folder / "results/.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = snakemake(folder, "--forcerun", "report")
    assert result.returncode == 1 and "another sweep is running" in result.stdout


def test_snakemake_refuses_a_bad_config_too(tmp_path):
    result = snakemake(tmp_path, overrides=["precision=[int8]"])
    assert result.returncode == 2 and "Traceback" not in result.stdout


@pytest.mark.xdist_group("failure")
def test_a_failure_leaves_the_others_finished_and_shows_its_cause(tmp_path):
    g = Builder()
    onnx.save(g.model(g("Det", g.input(["N", 3, 3]))), tmp_path / "det.onnx")
    for name in "ab":
        small_project(tmp_path / name, seed=ord(name))
    (tmp_path / "damaged.onnx").write_text("no model")
    command = ["bitsweep", "run", "models=[det.onnx,damaged.onnx,a/net.onnx,b/net.onnx]", *QUICK]
    command += ["precisions=[fp32]", "passes=[O3]", "dataset.limit=4"]
    result = run(tmp_path, *command)
    det, damaged, good, twin = rows = summary(tmp_path)
    assert result.returncode == 1
    assert [row["status"] for row in rows] == ["failed", "failed", "ok", "ok"]
    answers = [predictions(each) for each in tmp_path.glob("results/runs/*-net/host/fp32/O3/b1")]
    assert (good["model"], twin["model"]) == ("a-net", "b-net") and answers[0] != answers[1]
    assert re.fullmatch(r"compile failed: .*operators: Det.*/compile\.log", det["reason"])
    assert "export failed" in damaged["reason"] and "not a readable ONNX" in damaged["reason"]
    assert (good["top1"], good["agreement"]) == ("", "100") and "IMAGENET_DIR" in good["notes"]
    assert det["reason"] in result.stdout
    assert "operators: Det" in (tmp_path / "results/report.html").read_text()
    assert jobs(run(tmp_path, *command)) == {"compile": 1, "export": 1}
    assert run(tmp_path, *command, "models=[a/net.onnx,b/net.onnx]").returncode == 0
    assert [row["status"] for row in summary(tmp_path)] == ["ok", "ok"]


@pytest.mark.xdist_group("layer")
def test_a_single_layer_leaves_its_search_to_read_beside_other_baselines(tmp_path):
    command = ["bitsweep", "run", "models=[conv-layer]", "precisions=[fp32]", "tuning.trials=4"]
    command += ["baselines=[openvino,torch]", "dataset.limit=2", *QUICK[:2]]
    result = run(tmp_path, *command)
    assert result.returncode == 0, result.stdout
    rows = summary(tmp_path)
    assert [row["runtime"] for row in rows] == ["tvm", "openvino", "torch"]
    assert all(row["status"] == "ok" and float(row["snr_db"] or 999) > 80 for row in rows)
    search = tmp_path / "results/runs/conv-layer/host/fp32/tuned/b1/search"
    assert "conv3x3s1_512to512_7x7: 4 trials" in (search / "schedules.txt").read_text()
    assert {path.suffix for path in search.glob("[!.]*")} == {".csv", ".s", ".svg", ".tir", ".txt"}


@pytest.mark.xdist_group("widths")
def test_a_mixed_precision_and_a_file_that_came_quantized(tmp_path):
    onnx.save(residual_network(), tmp_path / "float.onnx")
    onnx.save(quantized(residual_network(), tmp_path / "made")[0], tmp_path / "theirs.onnx")
    command = ["bitsweep", "run", "models=[float.onnx,theirs.onnx]", "passes=[O3]", "baselines=[]"]
    command += ["precisions=[mixed-size,source]", "dataset.limit=8", *QUICK[:2]]
    command += ["calibration.count=12"]
    result = run(tmp_path, *command)
    assert result.returncode == 0, result.stdout
    mixed, *impossible, source = rows = summary(tmp_path)
    assert [row["status"] for row in rows] == ["ok", "unsupported", "unsupported", "ok"]
    assert ["Use fp32" in impossible[0]["reason"], "[source]" in impossible[1]["reason"]] == [
        True
    ] * 2
    assert "% int" in mixed["arithmetic"] and "came quantized" in source["notes"]
    assert (tmp_path / "results/models/float/mixed-size/host/layers.csv").exists()
