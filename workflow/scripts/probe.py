import bitsweep.runtimes.lean_tvm  # noqa: F401
from bitsweep.measure.probe import probe
from bitsweep.sweep.workflow.job import job
from bitsweep.targets.settings import Target

with job(snakemake) as (_, outputs, params):
    probe(Target(**params.target), outputs.result)
