from pathlib import Path

from bitsweep.measure.original import export_original
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (inputs, outputs, params):
    export_original(
        Path(params.source),
        inputs.onnx,
        inputs.inputs,
        snakemake.wildcards.baseline,
        outputs.onnx,
        outputs.result,
    )
