"""Runs bitsweep as a user would, in a folder of the test's own."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import onnx

from helpers.data import write_listed
from helpers.graphs import Builder

QUICK = ["latency.rounds=2", "latency.seconds=0.02", "calibration.count=2", "baselines=[]"]
SMALL = [*QUICK, "models=[net.onnx]", "dataset.path=images", "precisions=[int8]", "passes=[O3]"]
SMALL_RUN = "results/runs/net/host/int8/O3/b1"


def run(folder, *command):
    """A sweep prints Snakemake's log, from which `jobs` are counted."""
    if command[:2] in (("bitsweep", "run"), ("bitsweep", "compile")):
        command = *command[:2], "--verbose", *command[2:]
    return subprocess.run(
        [sys.executable, "-m", *map(str, command)],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def sweep(folder, *arguments):
    result = run(folder, "bitsweep", "run", *arguments)
    assert result.returncode == 0, "\n".join([result.stdout[-1500:], *failed_logs(folder, result)])
    return result


def failed_logs(folder, result):
    named = dict.fromkeys(re.findall(r"Log: (\S+\.log)", result.stdout))
    return [f"{name}:\n{(folder / name).read_text()[-1500:]}" for name in named]


def jobs(result):
    return Counter(re.findall(r"^(?:local)?rule (?!all:)(\w+):", result.stdout, re.MULTILINE))


def summary(folder):
    with (folder / "results/summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def predictions(folder):
    return json.loads((folder / "accuracy.json").read_text())["predictions"]


def small_project(folder, seed=0):
    """A classifier of two layers, whose answers depend on the image, and twenty images."""
    rng, g = np.random.default_rng(seed), Builder()
    x = g(
        "Relu", g("Conv", g.input(["N", 3, 16, 16]), rng.normal(size=(16, 3, 4, 4)), strides=[4, 4])
    )
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        g.model(g("MatMul", g("Flatten", x), rng.normal(size=(256, 1000)))), folder / "net.onnx"
    )
    write_listed(folder / "images", range(20))
    return folder


def start(folder, *arguments):
    # Tests run as a background job ignore Ctrl-C, and the sweep would inherit that.
    command = ["env", "--default-signal=INT", sys.executable, "-m", "bitsweep", "run"]
    command += ["--verbose", *arguments]
    with (folder / "output.log").open("w") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, start_new_session=True)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def kill_repeatedly(folder, arguments, count, longest_seconds, seed=0):
    """In turn: kill -9 of everything, Ctrl-C, and kill -9 of the command alone.

    Stops early if the sweep ends. Returns the rule that had last started at each kill, and the
    finished outputs that were made again.
    """
    rng, kills, finished, redone = np.random.default_rng(seed), [], set(), set()
    for index in range(count):
        process = start(folder, *arguments)
        with suppress(subprocess.TimeoutExpired):
            process.wait(rng.uniform(1, longest_seconds))
        if is_running := process.poll() is None:
            how = os.kill if index % 3 == 2 else os.killpg
            how(process.pid, signal.SIGINT if index % 3 == 1 else signal.SIGKILL)
            process.wait()
        text = (folder / "output.log").read_text()
        if is_running:
            kills.append(["none", *re.findall(r"^(?:local)?rule (\w+):", text, re.MULTILINE)][-1])
        for outputs, job in re.findall(r"    output: (.*)\n(?:    .*\n)*?    jobid: (\d+)", text):
            for path in outputs.split(", "):
                if path in finished:
                    redone.add(path)
                if re.search(rf"Finished jobid: {job} ", text):
                    finished.add(path)
        if not is_running:
            assert process.returncode == 0, text[-5000:]
            break
    return kills, redone
