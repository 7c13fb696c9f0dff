from pathlib import Path

# The importer needs it only for some models, but here it is imported once for the whole sweep.
import onnxscript.optimizer  # noqa: F401

import bitsweep.runtimes.lean_tvm  # noqa: F401
from bitsweep.compiler.emit.build import compile_model
from bitsweep.compiler.settings import PassPlan
from bitsweep.sweep.workflow.job import job
from bitsweep.sweep.workflow.paths import CODE_CACHE, DESCRIBE
from bitsweep.targets.hardware import physical_cores

with job(snakemake) as (inputs, outputs, params):
    # If this step fails, the library of the earlier code must not stay.
    Path(DESCRIBE.output.format(**snakemake.wildcards)).unlink(missing_ok=True)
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
        Path(CODE_CACHE),
        min(int(snakemake.resources.processes), physical_cores()),
    )
