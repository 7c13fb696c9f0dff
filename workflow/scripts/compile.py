import bitsweep.runtimes.lean_tvm  # noqa: F401
from bitsweep.compiler.emit.build import compile_model
from bitsweep.compiler.settings import PassPlan
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (inputs, outputs, params):
    compile_model(
        inputs.onnx,
        inputs.info,
        inputs.target,
        inputs.choices,
        PassPlan.model_validate_json(params.passes),
        int(snakemake.wildcards.batch),
        outputs.library,
        outputs.result,
        inputs.inputs,
        params.dump_ir,
    )
