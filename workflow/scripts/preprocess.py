from bitsweep.data.settings import Split
from bitsweep.results.task import StatedTask
from bitsweep.sweep.workflow.job import job
from bitsweep.tasks.preprocess import preprocess

with job(snakemake) as (inputs, outputs, params):
    task = StatedTask(**params.task) if params.task else None
    preprocess(inputs.info, Split(**params.split), params.preprocessing, outputs.result, task)
