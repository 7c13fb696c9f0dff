from bitsweep.measure.accuracy import measure_accuracy
from bitsweep.measure.artifact import Artifact
from bitsweep.runtimes.runner import without_compiler
from bitsweep.sweep.workflow.job import job, runtime_threads

without_compiler()
with job(snakemake) as (inputs, outputs, params):
    measure_accuracy(
        Artifact(params.runtime, inputs.artifact, int(snakemake.wildcards.batch)),
        inputs.float_onnx,
        inputs.inputs,
        inputs.reference,
        inputs.target,
        runtime_threads(snakemake),
        outputs.result,
    )
