"""The default number of threads, on a made-up machine of 16 cores."""

import os
from pathlib import Path

import pytest

from bitsweep.targets import hardware

V1 = "1 0 0:1 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"
V2 = "1 0 0:1 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"


def v1(folder, quota):
    folder = f"cpu,cpuacct/{folder}"
    return {f"{folder}cpu.cfs_quota_us": f"{quota}\n", f"{folder}cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("mount", "group", "files", "cores"),
    [
        (V2, "0::/", {"cpu.max": "200000 100000"}, 2),
        (V2, "0::/a/b", {"a/b/cpu.max": "350000 100000"}, 3),
        (V2, "0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        (V2, "0::/a", {"a/cpu.max": "50000 100000", "b/cpu.max": "max 100000"}, 1),
        (V1.format("/"), "5:cpuset:/b\n4:cpu,cpuacct:/a", v1("", -1) | v1("a/", 500000), 5),
        (V1.format("/docker/a"), "4:cpu,cpuacct:/docker/a", v1("", 600000), 6),
        (V1.format("/"), "4:cpu,cpuacct:/", v1("", -1), 16),
    ],
)
def test_the_smallest_quota_above_the_process_holds(
    tmp_path, monkeypatch, mount, group, files, cores
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": group, "proc/self/mountinfo": mount}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "Path", lambda path: tmp_path / Path(path).relative_to("/"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert hardware.physical_cores.__wrapped__() == cores
