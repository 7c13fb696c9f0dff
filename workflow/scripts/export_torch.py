from bitsweep.baselines.torch_file import save_module
from bitsweep.models.settings import Model
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (_, outputs, params):
    save_module(Model(**params.source["model"]), outputs.result)
