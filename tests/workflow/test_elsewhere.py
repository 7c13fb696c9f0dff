"""One small sweep on this CPU, and the same on a cluster, over RPC, under QEMU and after kills."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import combinations

import numpy as np
import pytest
import slurm_cluster

from bitsweep.cli import main
from bitsweep.data.images.classes import class_names
from helpers.arm import require_programs
from helpers.sweeps import (
    SMALL,
    SMALL_RUN,
    jobs,
    kill_repeatedly,
    predictions,
    run,
    small_project,
    start,
    summary,
    sweep,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("elsewhere")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = small_project(tmp_path_factory.mktemp("local"))
    sweep(folder, *SMALL)
    assert len({answers[0] for answers in predictions(folder / SMALL_RUN)}) > 3
    return folder, predictions(folder / SMALL_RUN)


def write_target(folder, name, text):
    (folder / "config/target").mkdir(parents=True, exist_ok=True)
    (folder / f"config/target/{name}.yaml").write_text(text)


def answers_on(folder, target, passes="O3"):
    return predictions(folder / SMALL_RUN.replace("host", target).replace("O3", passes))


def test_kills_at_any_moment_lose_nothing_and_redo_nothing(local, tmp_path):
    # The probe outlasts these kills, so without this no step would finish between them.
    sweep(small_project(tmp_path), *SMALL, "--", "results/targets/host.json")
    kills, redone = kill_repeatedly(tmp_path, SMALL, count=3, longest_seconds=12)
    sweep(tmp_path, *SMALL)
    assert len(kills) >= 2 and not redone and predictions(tmp_path / SMALL_RUN) == local[1]
    assert not list(tmp_path.rglob("*.partial*"))


def test_ctrl_c_says_how_to_go_on_and_leaves_no_history(tmp_path):
    process = start(small_project(tmp_path), *SMALL)
    wait_until(lambda: any(tmp_path.glob("results/models/net/*.log")))
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) == 130 and not (tmp_path / "results/history").exists()
    assert "The same command carries on" in (tmp_path / "output.log").read_text()


def test_a_sweep_on_slurm_gives_the_local_answers(local, tmp_path):
    require_programs(*slurm_cluster.PROGRAMS)
    write_target(
        small_project(tmp_path),
        "host",
        "cpu: host\ncluster: {partition: timing, constraint: plain}",
    )
    with slurm_cluster.cluster():
        sweep(tmp_path, *SMALL, "--", "--profile", "slurm", "--seconds-between-status-checks", "1")
        assert predictions(tmp_path / SMALL_RUN) == local[1]
        again = sweep(
            tmp_path, *SMALL, "--", "--profile", "cluster", "--forcerun", "accuracy", "latency"
        )
        asked = subprocess.getoutput("squeue -h -t all -o '%k %P %f %h %m %l'").splitlines()
    assert set(jobs(again)) == {"accuracy", "latency", "summary", "report"}
    assert predictions(tmp_path / SMALL_RUN) == local[1]
    (latency,), (compiling,) = (
        [a for a in asked if a.startswith(f"rule_{n}")] for n in ("latency", "compile")
    )
    assert " timing plain NO " in latency and " general (null) OK " in compiling
    assert sum(" timing plain NO " in each for each in asked) == 4
    assert summary(tmp_path)[0]["threads"] == summary(local[0])[0]["threads"]


@contextmanager
def rpc_server(port):
    command = [sys.executable, "-m", "tvm.exec.rpc_server", "--host=127.0.0.1", f"--port={port}"]
    settings = {"TVM_NUM_THREADS": "1", "TVM_USE_RUNTIME_LIB": "1"}
    server = subprocess.Popen(
        [*command, f"--port-end={port + 1}"], env=os.environ | settings, start_new_session=True
    )
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_tuning_over_rpc_survives_a_killed_server(local):
    folder, port = local[0], slurm_cluster.free_port()
    write_target(
        folder, "board", f"cpu: host\nrpc: {{host: 127.0.0.1, port: {port}, patience: 20}}"
    )
    arguments = [*SMALL, "targets=[board]", "passes=[tuned]", "tuning.trials=8"]
    with rpc_server(port):
        process = start(folder, *arguments)
        wait_until(
            lambda: list(folder.glob("results/tuning/*.jsonl")) or process.poll() is not None
        )
    assert process.wait() == 1
    assert (
        f"tune failed: The RPC server at 127.0.0.1:{port} stopped answering"
        in summary(folder)[0]["reason"]
    )
    with rpc_server(port):
        assert "probe" not in jobs(sweep(folder, *arguments))
    (row,) = summary(folder)
    assert (row["status"], row["threads"], row["speedup"]) == ("ok", "1", "")
    assert float(row["latency_median_ms"]) > 0 and float(row["roofline_share"]) > 0
    assert answers_on(folder, "board", "tuned") == local[1]


def test_arm_is_emulated_and_a_missing_compiler_fails_only_its_target(local, capsys):
    require_programs("aarch64-linux-gnu-g++", "qemu-aarch64")
    folder = local[0]
    write_target(
        folder, "arm", "cpu: neoverse-v1\ntriple: aarch64-linux-gnu\nqemu: max\nemulated_inputs: 9"
    )
    write_target(
        folder, "risc", "cpu: generic\ntriple: riscv64-linux-gnu\nlinker: absent-linux-gnu-g++"
    )
    assert run(folder, "bitsweep", "run", *SMALL, "targets=[arm,risc]").returncode == 1
    arm, risc = summary(folder)
    assert (arm["status"], arm["images"], arm["latency_median_ms"]) == ("emulated", "9", "")
    assert [each[0] for each in answers_on(folder, "arm")] == [each[0] for each in local[1][::2]]
    assert "apt install g++-absent-linux-gnu" in risc["reason"]
    built = folder / SMALL_RUN.replace("host", "arm")
    assert main(["inspect", str(built)]) == 0 and "usmmla" in capsys.readouterr().out
    assert main(["predict", str(built / "model.so"), "a.png"]) == 2
    assert "not aarch64" in capsys.readouterr().err


def test_predict_gives_the_scored_classes_from_a_copied_library(local, tmp_path):
    folder, answers = local
    shutil.copy(folder / SMALL_RUN / "model.so", tmp_path)
    image = json.loads((folder / SMALL_RUN / "accuracy.json").read_text())["scored"][0]
    printed = run(tmp_path, "bitsweep", "predict", "model.so", image).stdout
    assert re.findall(r"%  (.*)", printed) == [class_names()[index] for index in answers[0]]
    np.savez(tmp_path / "in.npz", anything=np.ones((3, 3, 16, 16)))
    assert (
        run(tmp_path, "bitsweep", "predict", "model.so", "in.npz", "-o", "out.npz").returncode == 0
    )
    (scores,) = np.load(tmp_path / "out.npz").values()
    assert scores.shape == (3, 1000) and all(
        np.array_equal(*pair) for pair in combinations(scores, 2)
    )


def test_compile_reuses_the_sweeps_library(local, tmp_path):
    overrides = ["dataset.path=images", "calibration.count=2"]
    result = run(
        local[0],
        "bitsweep",
        "compile",
        "net.onnx",
        "--precision",
        "int8",
        *overrides,
        "-o",
        tmp_path / "a.so",
    )
    assert result.returncode == 0 and not jobs(result) and "checked against" in result.stdout
    assert (tmp_path / "a.so").read_bytes() == (local[0] / SMALL_RUN / "model.so").read_bytes()
