"""The threads that share a kernel's loop, and where they start."""

import shutil
import subprocess
from pathlib import Path

import pytest

from bitsweep.compiler.emit.native.launcher import HEADERS
from helpers.topology import two_sockets  # noqa: F401

STRESS = Path(__file__).with_name("pool_stress.c")


def built(folder, source, *options):
    includes = f"-I{folder}", f"-I{HEADERS[0].parent}"
    command = ["gcc", "-O1", *options, *includes, source, "-pthread", "-o", folder / "program"]
    subprocess.run(command, check=True)
    return folder / "program"


def stress(program, threads):
    command = [program, str(threads)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("options", [[], ["-fsanitize=thread"]], ids=["plain", "sanitized"])
def test_every_step_runs_once_and_in_order_on_up_to_64_threads(tmp_path, options):
    program = built(tmp_path, STRESS, *options)
    for threads in (2, 7, 64):
        done = stress(program, threads)
        assert done.returncode == 0, done.stderr


def test_the_sanitizer_notices_a_report_that_is_not_ordered(tmp_path):
    (pool,) = (header for header in HEADERS if header.name == "pool.h")
    ordered = "+ done, memory_order_release"
    assert ordered in pool.read_text()
    planted = pool.read_text().replace(ordered, "+ done, memory_order_relaxed")
    (tmp_path / pool.name).write_text(planted)
    program = built(tmp_path, shutil.copy(STRESS, tmp_path), "-fsanitize=thread")
    assert "data race" in stress(program, 2).stderr


PLACING = """
#define _GNU_SOURCE
#define SYSTEM_ROOT "."
#include <stdlib.h>
#include "cpus.h"
static unsigned long allowed;
int sched_getaffinity(pid_t process, size_t size, cpu_set_t *set) {
  return memset(set, 0, size), memcpy(set, &allowed, sizeof allowed), 0;
}
int main(int count, char **arguments) {
  allowed = atol(arguments[1]);
  Placement placement = placement_from(atoi(arguments[2]));
  for (int cpu; (cpu = next_core(&placement)) != NO_CPU;) printf("%d ", cpu);
}
"""


def test_threads_start_on_physical_cores_by_cache_and_then_by_node(tmp_path, two_sockets):  # noqa: F811
    (tmp_path / "place.c").write_text(PLACING)
    program = built(tmp_path, tmp_path / "place.c")

    def order(caller, allowed=range(16), root=two_sockets):
        mask = sum(1 << cpu for cpu in allowed)
        printed = subprocess.check_output([program, str(mask), str(caller)], cwd=root)
        return list(map(int, printed.split()))

    assert order(0) == [2, 4, 6, 1, 3, 5, 7]
    assert order(15) == [5, 1, 3, 0, 2, 4, 6]
    assert order(0, allowed=[0, 1, 8, 12]) == [12, 1]
    assert order(0, root=tmp_path) == []
