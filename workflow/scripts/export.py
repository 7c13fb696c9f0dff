from functools import partial

from bitsweep.data.settings import Split
from bitsweep.models.export import export_model
from bitsweep.models.settings import Model
from bitsweep.sweep.workflow.job import job
from bitsweep.tasks.preprocess import draw_inputs

with job(snakemake) as (_, outputs, params):
    draw = partial(draw_inputs, Split(**params.check), params.preprocessing)
    export_model(
        Model(**params.source["model"]), params.source["shapes"], draw, outputs.onnx, outputs.info
    )
