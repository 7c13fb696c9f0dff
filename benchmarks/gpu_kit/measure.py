"""Tries each row's candidates, times it beside torch, and writes results/ for `bitsweep report`."""

import ctypes
import json
import lzma
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rivals
import seeded
import torch

ROUNDS, CALLS, TRIAL_CALLS = 15, 10, 9
LEAST_GAIN = 0.001
"""Of the whole model's time. Less is noise."""
RESULTS = Path("results")
Document = dict[str, Any]


def address(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


class Row:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts = facts = json.loads(lzma.decompress((folder / "row.json.xz").read_bytes()))
        self.tools = tools = ctypes.CDLL(str(folder.resolve() / "tools.so"))
        tools.open_session.restype = tools.load.restype = ctypes.c_void_p
        tools.seconds.restype = ctypes.c_double
        self.session = ctypes.c_void_p(tools.open_session())
        self.input = seeded.inputs(facts["input_shape"], facts["vocabulary"])
        self.expected = np.fromfile(folder / "check.bin", np.float32, offset=self.input.nbytes)
        self._modules = {"": ctypes.c_void_p(tools.load(self.session, None))}
        self._names: dict[str, bytes] = {}

    def error(self) -> float:
        got = np.full_like(self.expected, np.nan)
        self.tools.run(self.session, address(self.input), address(got))
        return float(np.linalg.norm(got - self.expected) / np.linalg.norm(self.expected))

    def seconds(self, entry: str = "main") -> float:
        return self.tools.seconds(self.session, *self.facts["entries"][entry], 1)

    def steady_seconds(self) -> float:
        return float(np.median([self.seconds() for _ in range(1 + TRIAL_CALLS)][1:]))

    def use(self, task: Document, candidate: Document) -> None:
        if (file := candidate["file"]) not in self._modules:
            image = (self.folder / file).with_suffix(".cubin").read_bytes()
            self._modules[file] = ctypes.c_void_p(self.tools.load(self.session, image))
        # The session keeps the pointer.
        name = self._names.setdefault(candidate["kernel"], candidate["kernel"].encode())
        for launch in task["launches"]:
            self.tools.replace(self.session, launch, self._modules[file], name, *candidate["sizes"])

    def tune(self) -> Iterator[Document]:
        """Each candidate is judged by the whole model's time, and the winners stay in place."""
        for task in self.facts["tasks"]:
            (rule, *others), calls = task["candidates"], len(task["launches"])
            self.error()
            alone = min(self.tools.seconds(self.session, task["launches"][0], 1, 10) for _ in "ab")
            best, gain = rule, LEAST_GAIN * self.steady_seconds()
            for candidate in others:
                self.use(task, rule)
                before = self.steady_seconds()
                self.use(task, candidate)
                saved = before - self.steady_seconds()
                if not self.error() <= self.facts["limit"]:
                    sys.exit(f"{self.folder}: {candidate['choice']} is wrong for {task['key']}.")
                if saved > gain:
                    best, gain = candidate, saved
                yield {
                    "format": 2,
                    "kernel": task["key"],
                    "choice": candidate["choice"],
                    "rule": rule["choice"],
                    "rule_seconds": alone,
                    "seconds": max(alone - saved / calls, alone / 10),
                }
            self.use(task, best)

    def at_last_token(self) -> None:
        """Leaves the cache and the arena as a decode after the whole input finds them."""
        logits, last = np.empty(self.facts["vocabulary"], np.float32), self.input.shape[1] - 1
        self.tools.extend(self.session, address(self.input), last, 0, address(logits))
        self.tools.extend(self.session, address(self.input[:, last:]), 1, last, address(logits))


def in_turns(timers: dict[str, rivals.Timer]) -> dict[str, np.ndarray]:
    """Milliseconds, by round. Each round's first call brings the weights back into the cache."""
    rounds = [
        [1000 * np.median([timer() for _ in range(1 + CALLS)][1:]) for timer in timers.values()]
        for _ in range(ROUNDS)
    ]
    return dict(zip(timers, np.array(rounds).T, strict=True))


def compared(times: dict[str, np.ndarray]) -> str:
    ours = times.pop("ours")
    ratios = (
        f"{np.median(each / ours):.2f} times {name} ({np.median(each):.3f} ms)"
        for name, each in times.items()
    )
    return ", ".join([f"{np.median(ours):.3f} ms", *ratios])


def line_of(row: Row, passes: str, times: dict[str, np.ndarray], gpu: Document) -> Document:
    ours = times["ours"]
    # Of 15 rounds, the fourth from each end bound the median with 95% confidence.
    low, median, high = np.sort(ours)[[3, ROUNDS // 2, -4]].tolist()
    error = row.error()
    remark = f"seeded weights; error {error:.2g} against ONNX Runtime; {compared(dict(times))}"
    print(f"{row.folder.name} {passes}: {remark}", flush=True)
    if not error <= row.facts["limit"]:
        sys.exit(f"{row.folder}: its error passes {row.facts['limit']:.2g}.")
    return row.facts["line"] | {
        "passes": passes,
        "cpu": gpu["gpu"],
        "hardware": gpu,
        "remarks": [remark],
        "latency_low_ms": low,
        "latency_median_ms": median,
        "latency_high_ms": high,
        "throughput": 1000 * row.facts["line"]["batch"] / median,
    }


def generation(row: Row, bandwidth: float) -> Document:
    facts, tokens = row.facts, row.input.shape[1]
    row.at_last_token()
    sizes = (facts["decoder"][name] for name in ("layers", "heads", "width", "vocabulary"))
    timers = {"ours": partial(row.seconds, "decode"), "torch": rivals.decoder(*sizes, tokens - 1)}
    times = in_turns(timers)
    decode = float(np.median(times["ours"])) / 1000
    share = facts["decode_bytes"] / decode / bandwidth
    logits = np.empty(facts["vocabulary"], np.float32)
    row.tools.extend(row.session, address(row.input), tokens, 0, address(logits))
    prefill = float(np.median([row.seconds("prefill") for _ in range(CALLS)]))
    print(
        f"{row.folder.name}: decode {compared(times)}, {facts['decode_bytes'] / 1e6:.0f} MB, "
        f"{share:.1%} of {bandwidth / 1e12:.2f} TB/s; prefill of {tokens} {1000 * prefill:.3f} ms"
    )
    return {"decode_tokens_per_second": 1 / decode, "prefill_tokens_per_second": tokens / prefill}


def main() -> None:
    kit = json.loads(Path("kit.json").read_text())
    summary, lines, trials = kit["summary"], [], []
    gpu = {"cpu": "", "cpu_id": "", "architecture": "", "cores": 1, "vector_features": []}
    gpu["gpu"] = torch.cuda.get_device_name()
    print(f"{gpu['gpu']}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    bandwidth = rivals.bytes_per_second()
    for name in kit["rows"]:
        row = Row(Path(name))
        line, timers = row.facts["line"], {"ours": row.seconds}
        if not row.facts["decoder"]:
            kind = line["precision"] if line["precision"] in ("fp32", "bf16") else "fp16"
            timers |= rivals.resnet(row.facts["architecture"], line["batch"], kind)
        row.error()
        lines.append(line_of(row, line["passes"], in_turns(timers), gpu))
        if row.facts["decoder"]:
            lines[-1] |= generation(row, bandwidth)
        if row.facts["tasks"]:
            trials += row.tune()
            lines.append(line_of(row, "tuned", in_turns(timers), gpu))
        row.tools.close_session(row.session)
    (RESULTS / "tuning").mkdir(parents=True, exist_ok=True)
    summary |= {"rows": lines, "hardware": gpu}
    (RESULTS / "summary.json").write_text(json.dumps(summary, indent=1))
    header = {"format": 1, "conditions": kit["conditions"] | {"cpu": [gpu["gpu"]]}}
    records = "".join(json.dumps(each) + "\n" for each in (header, *trials))
    (RESULTS / "tuning/kit.jsonl").write_text(records)


if __name__ == "__main__":
    main()
