"""Reads TorchInductor's scheduler dump: ir_post_fusion.txt or ir_pre_fusion.txt."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from bitsweep.support.errors import BitsweepError
from bitsweep.support.text import read_typed_text

_HEADER = re.compile(r"(\w+): (\w*(?:SchedulerNode|Reductions))\((.*)\)")
_MEMBER = re.compile(r"\w+\.snodes\[\d+\] ?=")
_LAYOUT = re.compile(r"(\w+)\.(?:node\.)?layout = (\w+)\((.*)")
_TENSOR = re.compile(r"torch\.(\w+), size=\[(.*?)\], stride=\[(.*?)\]")
_USERS = re.compile(r"(\w+)\.users = ")
_USER = re.compile(r"NodeUser\(node=(?:OUTPUT|\w+\(name='(\w+)'\))")
_SHARES = re.compile(r"(\w+)\.(?:mutations|aliases) = (.*)")
_OPERATION = re.compile(r"= ops\.(\w+)\(")
_KERNEL = re.compile(r"\w+\.node\.kernel = (.*)")
_LAST_LINE = re.compile(
    r"return \w+|\w+\.node\.kernel = .+|\]|\w+\.sizes = .*\)|tl\.store\(.*\)|'''.*\)"
)
_KINDS = {
    "ExternKernelSchedulerNode": "extern",
    "NopKernelSchedulerNode": "nop",
    "SchedulerNode": "single",
}
_NO_COMPUTATION = ("load", "store", "store_reduction", "constant", "index_expr")
_OUTPUT = ""
_LARGEST = 10


@dataclass
class _Buffer:
    """`size` is None where a length is symbolic, and `owns` is false for a view of another."""

    made_at: int
    dtype: str = ""
    shape: str = ""
    size: int | None = None
    owns: bool = False
    users: set[str] = field(default_factory=set)
    shares: list[str] = field(default_factory=list)


@dataclass
class _Node:
    name: str
    kind: str
    operator: str
    expected_members: int
    members: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    operations: list[str] = field(default_factory=list)


def inspect_dump(path: Path) -> dict[str, Any]:
    """`kinds` counts the nodes at the file's top level, where torch writes a fused node's members
    too. `kernel_kinds` counts only those that are scheduled.
    """
    written = [line.rstrip() for line in read_typed_text(path).splitlines() if line.strip()]
    lines = [line.strip() for line in written]
    nodes, buffers = _parse(lines)
    if not nodes:
        raise BitsweepError(
            f"{path} is no TorchInductor scheduler dump. Run torch.compile with "
            "TORCH_COMPILE_DEBUG=1, "
            "and name the ir_post_fusion.txt that it writes."
        )
    indices = {
        name: index for index, node in enumerate(nodes) for name in (node.name, *node.members)
    }
    absent = sorted(
        {user for buffer in buffers.values() for user in buffer.users} - indices.keys() - {_OUTPUT}
    )
    last = nodes[-1]
    is_whole = last.buffers and len(last.members) >= last.expected_members
    if absent or not is_whole or not _LAST_LINE.fullmatch(lines[-1]):
        problem = f"{last.name} is incomplete"
        if absent:
            problem = f"it refers to {absent[0]}, which is missing"
        raise BitsweepError(f"{path} is cut off: {problem}. Copy the whole file again.")
    stored = _lifetimes(buffers, indices | {_OUTPUT: len(nodes)}, nodes)
    return {
        "source": str(path),
        "kinds": _counted(
            _KINDS.get(header[2], "fused") for header in map(_HEADER.fullmatch, written) if header
        ),
        "kernel_kinds": _counted(node.kind for node in nodes),
        "kernels": [_kernel(node, buffers) for node in nodes],
        **_memory({name: buffers[name] for name in stored}, stored, nodes),
    }


def _counted(kinds: Iterable[str]) -> dict[str, int]:
    counts = Counter(kinds)
    return {kind: counts[kind] for kind in (*_KINDS.values(), "fused")}


def _parse(lines: list[str]) -> tuple[list[_Node], dict[str, _Buffer]]:
    nodes: list[_Node] = []
    buffers: dict[str, _Buffer] = {}
    used = _Buffer(0)
    for previous, line in zip(["", *lines], lines, strict=False):
        if header := _HEADER.fullmatch(line):
            name, kind, inner = header.groups()
            if nodes and _MEMBER.fullmatch(previous):
                nodes[-1].members.append(name)
            else:
                members = 0 if kind in _KINDS else len(inner.split(","))
                nodes.append(
                    _Node(name, _KINDS.get(kind, "fused"), kind if members else inner, members)
                )
        elif not nodes:
            continue
        elif (layout := _LAYOUT.match(line)) and layout[1] not in nodes[-1].buffers:
            nodes[-1].buffers.append(layout[1])
            _describe(buffers.setdefault(layout[1], _Buffer(len(nodes) - 1)), layout[2], layout[3])
        elif shares := _SHARES.match(line):
            shared = re.findall(r"'(\w+)'", shares[2])
            buffers.setdefault(shares[1], _Buffer(len(nodes) - 1)).shares = shared
        elif kernel := _KERNEL.match(line):
            nodes[-1].operator = nodes[-1].operator if kernel[1] == "None" else kernel[1]
        elif operation := _OPERATION.search(line):
            nodes[-1].operations.append(operation[1])
        else:
            if users := _USERS.match(line):
                used = buffers.setdefault(users[1], _Buffer(len(nodes) - 1))
            used.users.update(_USER.findall(line))
    return nodes, buffers


def _describe(buffer: _Buffer, layout: str, arguments: str) -> None:
    if not (tensor := _TENSOR.search(arguments)):
        return
    buffer.dtype, buffer.shape = tensor[1], f"[{tensor[2]}]"
    buffer.owns = layout in ("FixedLayout", "FlexibleLayout")
    sizes, strides = (text.replace(",", " ").split() for text in (tensor[2], tensor[3]))
    if all(map(str.isdigit, sizes + strides)):
        bits = re.search(r"\d+", buffer.dtype)
        span = 1 + sum(
            (int(size) - 1) * int(stride) for size, stride in zip(sizes, strides, strict=True)
        )
        buffer.size = 0 if "0" in sizes else span * max(int(bits[0]) // 8 if bits else 1, 1)


def _lifetimes(
    buffers: dict[str, _Buffer], indices: dict[str, int], nodes: list[_Node]
) -> dict[str, int]:
    """The last node that needs each buffer with storage of its own, through views and mutations."""
    ends = {
        name: max([buffer.made_at, *map(indices.__getitem__, buffer.users)])
        for name, buffer in buffers.items()
    }
    for name, buffer in reversed(buffers.items()):
        for other in filter(ends.__contains__, buffer.shares):
            ends[other] = max(ends[other], ends[name])
    return {
        name: ends[name]
        for name, buffer in buffers.items()
        # What only its own fused kernel reads is never stored.
        if buffer.owns
        and not buffer.shares
        and not (nodes[buffer.made_at].kind == "fused" and ends[name] == buffer.made_at)
    }


def _memory(stored: dict[str, _Buffer], ends: dict[str, int], nodes: list[_Node]) -> dict[str, Any]:
    by_type: dict[str, dict[str, int]] = {}
    changes = [0] * (len(nodes) + 2)
    for name, buffer in stored.items():
        totals = by_type.setdefault(buffer.dtype, {"buffers": 0, "bytes": 0})
        totals["buffers"] += 1
        totals["bytes"] += buffer.size or 0
        changes[buffer.made_at] += buffer.size or 0
        changes[ends[name] + 1] -= buffer.size or 0
    live = list(accumulate(changes))[: len(nodes)]
    largest = sorted(stored.items(), key=lambda pair: -(pair[1].size or 0))[:_LARGEST]
    return {
        "buffers_by_type": by_type,
        "largest_buffers": [
            {"name": n, "dtype": b.dtype, "shape": b.shape, "bytes": b.size} for n, b in largest
        ],
        "buffers_of_unknown_size": sum(buffer.size is None for buffer in stored.values()),
        "peak_live_bytes": max(live),
        "peak_at": nodes[live.index(max(live))].name,
    }


def _kernel(node: _Node, buffers: dict[str, _Buffer]) -> dict[str, Any]:
    tensors = (buffers[name] for name in node.buffers)
    return {
        "name": node.name,
        "kind": node.kind,
        "operator": node.operator,
        "members": node.members,
        "fused": [name for name in dict.fromkeys(node.operations) if name not in _NO_COMPUTATION],
        "tensors": ", ".join(
            dict.fromkeys(tensor.dtype + tensor.shape for tensor in tensors if tensor.dtype)
        ),
    }
