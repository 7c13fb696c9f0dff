"""Sweeps a seeded Llama of 1.5 billion parameters, and gives the time and the peak memory.

    python benchmarks/large_model.py calibration.count=16 dataset.limit=4
    python benchmarks/large_model.py --layers 8 --quantize fp16,int8 calibration.count=4

With 8 layers its weights take 2.3 GB. `--quantize` stops at the quantized files. It writes the
model's file under config/model/ in the current folder, and needs 10 GB of disk.
"""

from __future__ import annotations

import argparse
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import transformers
from common import print_row

from bitsweep.sweep.config.resolve import resolve_sweep

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
}


def write_model(name: str, layers: int) -> None:
    if (file := Path(f"config/model/{name}.yaml")).exists():
        return
    more = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    transformers.LlamaConfig(**SIZES, **more, num_hidden_layers=layers).save_pretrained(
        folder := Path(name).resolve()
    )
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"source: hf:{folder}\npretrained: false\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=23)
    parser.add_argument("--quantize", metavar="PRECISIONS", help="make only these files")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    name, precisions = f"llama-{options.layers}-layers", options.quantize or "w4g32a8"
    write_model(name, options.layers)
    overrides = [f"models=[{name}]", f"precisions=[{precisions}]", "baselines=[]"]
    overrides += options.overrides
    if options.quantize:
        rows = [row for row in resolve_sweep(overrides).rows() if row.is_quantized]
        overrides += ["--", *sorted({row.source_onnx() for row in rows})]
    started, resident, own = time.monotonic(), 0, 0
    sweep = psutil.Popen([sys.executable, "-m", "bitsweep", "run", *overrides])
    while sweep.poll() is None:
        with suppress(psutil.Error):
            used = [each.memory_info() for each in (sweep, *sweep.children(recursive=True))]
            resident = max(resident, sum(each.rss for each in used))
            own = max(own, sum(each.rss - each.shared for each in used))
        time.sleep(0.2)
    busy = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print_row("minutes", "of CPU time", "peak GB of all its processes", "without mapped files")
    print_row((time.monotonic() - started) / 60, busy / 60, resident / 1e9, own / 1e9)
    return int(sweep.returncode)


if __name__ == "__main__":
    sys.exit(main())
