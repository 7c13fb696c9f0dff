from bitsweep.report.history import read_summary
from bitsweep.report.page import write_report
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (inputs, outputs, _):
    write_report([read_summary(inputs.summary)], outputs.result.parent)
