from bitsweep.report.outputs import write_report
from bitsweep.report.stored import read_summary
from bitsweep.steplog import job

with job(snakemake) as (inputs, outputs, _):
    write_report([read_summary(inputs.summary)], outputs.result.parent)
