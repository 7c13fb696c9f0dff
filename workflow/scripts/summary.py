from bitsweep.report.summary import collect, write_summary
from bitsweep.sweep.rows import Row
from bitsweep.sweep.workflow.job import job

with job(snakemake) as (_, outputs, params):
    rows = [Row(**row) for row in params.rows]
    earlier = [Row(**row) for row in params.earlier]
    write_summary(collect(rows), params.settings, outputs.csv.parent, earlier, rows)
