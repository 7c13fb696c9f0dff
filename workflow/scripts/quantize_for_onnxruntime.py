from bitsweep.baselines.onnx_runtime import quantize_for_onnx_runtime
from bitsweep.quantize.settings import Precision
from bitsweep.sweep.workflow.job import job, runtime_threads

with job(snakemake) as (inputs, outputs, params):
    precision = Precision(**params.precision)
    quantize_for_onnx_runtime(
        inputs.onnx,
        inputs.calibration,
        precision,
        outputs.result,
        runtime_threads(snakemake),
        outputs.trials,
    )
