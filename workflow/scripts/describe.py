from bitsweep.results.description import describe_library
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (inputs, outputs, _):
    describe_library(inputs.code, inputs.inputs, outputs.library)
