import bitsweep.runtimes.lean_tvm  # noqa: F401
from bitsweep.measure.profile import profile_artifact
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (inputs, outputs, _):
    profile_artifact(inputs.library, inputs.compiled, inputs.inputs, inputs.target, outputs.result)
