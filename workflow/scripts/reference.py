from bitsweep.measure.reference import predict_reference
from bitsweep.sweep.workflow.job import job, runtime_threads

with job(snakemake) as (inputs, outputs, _):
    predict_reference(inputs.float_onnx, inputs.inputs, runtime_threads(snakemake), outputs.result)
