from bitsweep.models.settings import Model
from bitsweep.runtimes.llamacpp.convert import write_gguf
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (_, outputs, params):
    write_gguf(Model(**params.source["model"]), *params.format, outputs.result)
