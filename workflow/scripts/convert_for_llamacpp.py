from bitsweep.baselines.llamacpp.convert import write_gguf
from bitsweep.models.settings import Model
from bitsweep.results.gguf import GgufFormat
from bitsweep.sweep.workflow.job import job, runtime_threads

with job(snakemake) as (inputs, outputs, params):
    write_gguf(
        Model(**params.source["model"]),
        GgufFormat(*params.format),
        inputs.calibration,
        outputs.result,
        runtime_threads(snakemake),
    ).write(outputs.conversion)
