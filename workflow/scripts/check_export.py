from functools import partial

from bitsweep.data.settings import Split
from bitsweep.models.export import check_export
from bitsweep.models.settings import Model
from bitsweep.sweep.workflow.job import job
from bitsweep.tasks.preprocess import draw_inputs

with job(snakemake) as (inputs, outputs, params):
    draw = partial(draw_inputs, Split(**params.check), params.preprocessing)
    check_export(Model(**params.source["model"]), draw, inputs.onnx, inputs.info, outputs.result)
