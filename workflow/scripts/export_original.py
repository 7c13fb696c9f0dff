from pathlib import Path

from bitsweep.models.original import export_original
from bitsweep.steplog import job

with job(snakemake) as (inputs, outputs, params):
    export_original(
        Path(params.source),
        inputs.onnx,
        inputs.inputs,
        snakemake.wildcards.baseline,
        outputs.onnx,
        outputs.result,
    )
