"""A library's description of format 1 becomes a Program."""

import json
from pathlib import Path

import pytest

from bitsweep.results.library import LibraryInfo
from bitsweep.ship import cuda as shipping
from bitsweep.support.errors import BitsweepError

SIZES = {"layers": 1, "heads": 2, "key_heads": 2, "key_size": 4, "width": 8, "vocabulary": 9}


def migrated(**parts):
    model = {"inputs": [], "outputs": [], "fixed_batch": False}
    target = {"llvm": {}, "threads": 1, "cpu_flags": [], "cuda": None}
    document = {"format": 1, "model": model, "target": target, "batch": 1, "passes": []}
    document |= dict.fromkeys(["tokenizer", "decoder", "preprocessing"]) | parts
    return LibraryInfo.parse(json.dumps(document), Path("model.so"))


def test_a_cpus_calls_become_steps():
    info = migrated(calls=["dense", "copy"], cuda=None)
    assert info.program.main.functions == ["dense", "copy"] and not info.is_recorded
    assert migrated(calls=None).program is None


def test_a_gpus_launches_keep_their_places_and_its_cache_becomes_a_state():
    tensor = {"space": "arena", "offset": 256, "shape": [1, 2], "dtype": "int64"}
    sizes = {"grid": [1, 1, 1], "block": [32, 1, 1], "shared_bytes": 0, "overlaps": False}
    launches = [{"kernel": f"k{i}", "arguments": [["cache", 0]], **sizes} for i in range(4)]

    def entry(*spans):
        calls = [{"name": "f", "first": a, "count": n, "results": [tensor]} for a, n in spans]
        return {"inputs": [tensor], "results": [tensor], "calls": calls}

    cuda = {"arch": "sm_90", "source": "", "launches": launches, "weights_digest": "ab"}
    cuda["entries"] = {"main": entry((0, 2), (2, 1)), "decode": entry((3, 1))}
    info = migrated(cuda=cuda, decoder={**SIZES, "positions": 32})
    program = info.program
    assert info.is_recorded and program.weights_mark == "ab"
    assert program.launch_ranges("main") == [range(2), range(2, 3)]
    assert program.launch_range("decode") == range(3, 4)
    assert [launch.kernel for launch in program.launches] == ["k0", "k1", "k2", "k3"]
    assert program.launches[3].arguments == [("state", 0)]
    assert program.entries["decode"].parameters[-1] == program.states["cache"]
    assert program.states["cache"].shape == (1, 2, 2, 32, 4)


def test_a_gpus_decoder_that_cuts_its_prompts_is_not_exported(monkeypatch, tmp_path):
    entries = {name: {"inputs": [], "results": [], "calls": []} for name in ("main", "prefill")}
    cuda = {"arch": "sm_90", "source": "", "launches": [], "weights_digest": "ab"}
    info = migrated(cuda=cuda | {"entries": entries}, decoder={**SIZES, "positions": 32})
    monkeypatch.setattr(shipping, "read_info", lambda _: info)
    with pytest.raises(BitsweepError, match="Compile it again"):
        shipping.export_cuda(Path("model.so"), Path("model.onnx"), [], tmp_path, "lm")
