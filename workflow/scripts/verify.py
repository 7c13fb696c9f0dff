from bitsweep.measure.artifact import Artifact
from bitsweep.measure.verify import verify
from bitsweep.runtimes.runner import without_compiler
from bitsweep.sweep.workflow.job import job, runtime_threads

without_compiler()
with job(snakemake) as (inputs, outputs, _):
    verify(
        Artifact("tvm", inputs.library, int(snakemake.wildcards.batch)),
        inputs.float_onnx,
        inputs.onnx,
        inputs.inputs,
        inputs.target,
        runtime_threads(snakemake),
        outputs.result,
    )
