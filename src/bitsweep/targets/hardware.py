"""What this machine is, read from Linux without loading any compiler."""

import os
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path, PurePosixPath

from pydantic import BaseModel

_CPUS = Path("/sys/devices/system/cpu")


class Hardware(BaseModel, frozen=True):
    cpu: str
    cpu_id: str
    architecture: str
    cores: int
    vector_features: list[str]
    gpu: str | None = None

    @property
    def name(self) -> str:
        """Of what computes."""
        return self.gpu or self.cpu

    @property
    def full_name(self) -> str:
        """It also tells CPUs of one name apart."""
        features = len(self.vector_features)
        return self.gpu or f"{self.cpu} ({self.cpu_id}; {features} vector features)"


@cache
def _cpu_fields() -> dict[str, str]:
    return fields_of(Path("/proc/cpuinfo").read_text())


def fields_of(cpuinfo: str) -> dict[str, str]:
    """Those of the first CPU."""
    pairs = (line.partition(":") for line in cpuinfo.split("\n\n")[0].splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def flags_in(fields: Mapping[str, str]) -> frozenset[str]:
    return frozenset(fields.get("flags", fields.get("Features", "")).split())


def cpu_flags() -> frozenset[str]:
    return flags_in(_cpu_fields())


def architecture_of(triple: str | None = None) -> str:
    """Of an LLVM triple, or else of this machine."""
    name = (triple or platform.machine()).partition("-")[0]
    if name in ("arm64", "aarch64"):
        return "aarch64"
    return "arm" if name.startswith(("arm", "thumb")) else name


def why_not_runnable(required_flags: Iterable[str]) -> str | None:
    missing = sorted(set(required_flags) - cpu_flags())
    return f"this CPU lacks {', '.join(missing)}" if missing else None


@cache
def physical_cores() -> int:
    """The physical cores that this process may use, within its container's CPU quota."""
    return max(min([len(_allowed_cores()), *_cpu_quotas()]), 1)


def core_groups(count: int, threads: int) -> list[set[int]]:
    """The CPUs for each of so many pools of threads. They share all if the cores are too few."""
    cores = _allowed_cores()
    if count * threads > len(cores):
        return [set().union(*cores)] * count
    starts = [len(cores) * group // count for group in range(count + 1)]
    return [set().union(*cores[first:end]) for first, end in pairwise(starts)]


def _allowed_cores() -> list[set[int]]:
    """Each one's CPUs. Those of one NUMA node are together, and so are those of one cache."""
    cores = defaultdict(set)
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = _CPUS / f"cpu{cpu}"
        nodes = tuple(node.name for node in folder.glob("node*"))
        cache_users = _text_if_any(folder / "cache/index3/shared_cpu_list")
        siblings = _text_if_any(folder / "topology/thread_siblings_list") or str(cpu)
        cores[nodes, cache_users, siblings].add(cpu)
    return [cores[place] for place in sorted(cores, key=lambda place: place[:2])]


def _cpu_quotas() -> Iterator[int]:
    """In whole CPUs. That of a group above this process's own holds for it too."""
    for folder in _cpu_cgroups():
        files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
        words = " ".join(map(_text_if_any, files)).split()
        # No limit is "max" in version 2, and -1 in version 1.
        if len(words) == 2 and words[0].isdecimal():
            yield int(words[0]) // int(words[1])


def _cpu_cgroups() -> Iterator[Path]:
    """This process's groups and those above them, as far as they are mounted."""
    groups = {}
    for line in _text_if_any(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _text_if_any(Path("/proc/self/mountinfo")).splitlines():
        root, mount_point = line.split()[3:5]
        kind, *_, options = line.partition(" - ")[2].split()
        if kind in groups and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container may see only its own part of the tree.
            path = groups[kind]
            parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
            yield from (Path(mount_point).joinpath(*parts[:n]) for n in range(len(parts) + 1))


def _text_if_any(path: Path) -> str:
    return path.read_text(errors="surrogateescape") if os.access(path, os.R_OK) else ""


def describe_hardware() -> Hardware:
    return describe_cpu(_cpu_fields(), platform.machine(), physical_cores())


def describe_cpu(fields: Mapping[str, str], architecture: str, cores: int) -> Hardware:
    identity = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    vector_prefixes = ("sse", "ssse", "avx", "fma", "f16c", "amx", "asimd", "sve", "i8mm", "neon")
    return Hardware(
        cpu=fields.get("model name", architecture),
        cpu_id=" ".join(fields[name] for name in identity if name in fields),
        architecture=architecture,
        cores=cores,
        vector_features=sorted(f for f in flags_in(fields) if f.startswith(vector_prefixes)),
    )
