from pathlib import Path

import bitsweep.runtimes.lean_tvm  # noqa: F401
from bitsweep.compiler.emit.build import compile_model
from bitsweep.compiler.settings import PassPlan
from bitsweep.sweep.workflow import paths
from bitsweep.sweep.workflow.job import job
from bitsweep.targets.hardware import physical_cores

with job(snakemake) as (inputs, outputs, params):
    # If this step fails, the library of the earlier code must not stay.
    Path(paths.DESCRIBE.output.format(**snakemake.wildcards)).unlink(missing_ok=True)
    compile_model(
        inputs.onnx,
        inputs.info,
        inputs.target,
        inputs.choices,
        PassPlan.model_validate_json(params.passes),
        int(snakemake.wildcards.batch),
        outputs.code,
        outputs.result,
        params.dump_ir,
        Path(paths.CODE_CACHE),
        min(int(snakemake.resources.processes), physical_cores()),
    )
