from bitsweep.models.export import export_model
from bitsweep.settings import Model, Split
from bitsweep.steplog import job

with job(snakemake) as (_, outputs, params):
    export_model(
        Model(**params.source["model"]),
        params.source["shapes"],
        outputs.onnx,
        outputs.info,
        Split(**params.check),
        params.preprocessing,
    )
