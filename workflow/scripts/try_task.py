from bitsweep.measure.task_trial import try_task
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (inputs, outputs, _):
    try_task(inputs.float_onnx, inputs.inputs, outputs.result)
