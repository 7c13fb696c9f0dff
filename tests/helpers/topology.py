"""What Linux shows of a server's cores."""

import pytest


@pytest.fixture
def two_sockets(tmp_path):
    """A root folder. Even CPUs are of one node, a node has two caches, and n+8 is on n's core."""
    root = tmp_path / "server"
    files = {f"node/node{node}/cpulist": range(node, 16, 2) for node in (0, 1)}
    for cpu in range(16):
        core = cpu % 8
        files[f"cpu/cpu{cpu}/node{cpu % 2}/cpulist"] = range(cpu % 2, 16, 2)
        cores = core & ~2, core | 2
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = core, core + 8
        files[f"cpu/cpu{cpu}/cache/index3/shared_cpu_list"] = *cores, *(n + 8 for n in cores)
    for name, cpus in files.items():
        (path := root / "sys/devices/system" / name).parent.mkdir(parents=True, exist_ok=True)
        # Both spellings occur.
        path.write_text(",".join(f"{n}-{n}" if n % 3 else str(n) for n in cpus) + "\n")
    return root
