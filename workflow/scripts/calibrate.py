from bitsweep.quantize.activations.stored import calibrate_file
from bitsweep.sweep.workflow.job import job, runtime_threads

with job(snakemake) as (inputs, outputs, params):
    calibrate_file(
        inputs.onnx,
        inputs.calibration,
        snakemake.wildcards.statistics == "covariances",
        runtime_threads(snakemake),
        outputs.result,
    )
