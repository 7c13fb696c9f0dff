"""A row's results, as a finished sweep leaves them in the current folder."""

from pathlib import Path

from bitsweep.support.files import write_text
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow import paths
from helpers.stored import write_result

MODEL = {"inputs": [], "outputs": [], "fixed_batch": None}


def finished_row(model="m", precision="int8", integer_share=100.0, statistics=None, **scores):
    names = {"model": model, "target": "host", "precision": precision, "passes": "O3"}
    row = Row(**names, batch=1, runtime="tvm", is_quantized=True, statistics=statistics)
    for step in row.steps():
        write_text(Path(row.path(step.output)), "")
        write_text(Path(row.path(step.log)), "")
    latency = {"status": "ok", "median_ms": 0.012345678, "speedup": 2.5}
    accuracy = {"agreement": 97.5, "top1": None, "images": 40, "dataset": "d", **scores}
    accuracy["judged_by"] = ["agreement" if accuracy["top1"] is None else "top1"]
    if "reference_top1" in scores:
        accuracy["top1_change"] = scores["top1"] - scores["reference_top1"]
    shares = {"int8": integer_share, "fp32": 100 - integer_share}
    compiled = {
        "seconds": 1,
        "instruction_set": "avx2",
        "multiply_adds": 9,
        "integer_share": integer_share,
    }
    compiled |= {
        "arithmetic": {k: v for k, v in shares.items() if v},
        "operators": [],
        "functions": {},
    }
    write_result(Path(row.path(paths.MODEL_INFO)), {}, {"model": MODEL})
    write_result(Path(row.path(paths.CHECK_EXPORT.output)), {}, {})
    write_result(Path(row.path(paths.VERIFY.output)), {}, {})
    write_text(Path(row.path(paths.LAYER_TABLE)), "")
    write_result(Path(row.path(paths.PROBE.output)), {}, {})
    write_result(Path(row.path(paths.LATENCY.output)), {"threads": 2}, latency)
    write_result(Path(row.path(paths.ACCURACY.output)), {}, accuracy)
    write_result(Path(row.path(paths.COMPILE_RESULT)), {}, compiled)
    write_result(Path(row.path(paths.PROFILE.output)), {}, {"roofline_share": 70.0})
    return row
