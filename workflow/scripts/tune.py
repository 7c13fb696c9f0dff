from pathlib import Path

import bitsweep.runtimes.lean_tvm  # noqa: F401
from bitsweep.compiler.settings import PassPlan
from bitsweep.sweep.workflow.job import job
from bitsweep.sweep.workflow.paths import CODE_CACHE, TUNING_RECORDS
from bitsweep.targets.hardware import physical_cores
from bitsweep.tuning.settings import Tuning
from bitsweep.tuning.tune import tune_model

with job(snakemake) as (inputs, outputs, params):
    tune_model(
        inputs.onnx,
        inputs.info,
        inputs.target,
        PassPlan.model_validate_json(params.passes),
        int(snakemake.wildcards.batch),
        Tuning(**params.budget),
        Path(TUNING_RECORDS),
        params.kernel_code,
        outputs.result,
        outputs.search_log,
        Path(CODE_CACHE),
        physical_cores(),
    )
