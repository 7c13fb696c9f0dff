from bitsweep.data.preprocess import preprocess
from bitsweep.data.settings import Split
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (inputs, outputs, params):
    preprocess(inputs.info, Split(**params.split), params.preprocessing, outputs.result)
