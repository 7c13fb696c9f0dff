import onnxscript.rewriter  # noqa: F401

from bitsweep.quantize.driver import quantize_file
from bitsweep.quantize.settings import Precision
from bitsweep.sweep.workflow.job import job, runtime_threads

with job(snakemake) as (inputs, outputs, params):
    precision = Precision(**params.precision)
    quantize_file(
        inputs.onnx,
        inputs.calibration,
        precision,
        runtime_threads(snakemake),
        outputs.result,
        outputs.table,
        inputs.statistics,
    )
