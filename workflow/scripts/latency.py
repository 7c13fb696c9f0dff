from pathlib import Path

from bitsweep.files import read_result
from bitsweep.measure.latency import measure_latency
from bitsweep.runtimes.runner import Artifact
from bitsweep.settings import Latency
from bitsweep.steplog import job

with job(snakemake) as (inputs, outputs, params):
    measure_latency(
        Artifact(params.runtime, inputs.artifact, int(snakemake.wildcards.batch)),
        inputs.yardstick,
        inputs.inputs,
        inputs.target,
        Latency(**params.least),
        outputs.result,
        [note for file in snakemake.input.originals for note in read_result(Path(file))["notes"]],
    )
