from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"


rule all:
    input:
        ROW_RESULTS,
        paths.SUMMARY,
        paths.SUMMARY_JSON,
        paths.SUMMARY_MARK,
        paths.REPORT,


include: "workflow/rules/export.smk"
include: "workflow/rules/preprocess.smk"
include: "workflow/rules/original.smk"
include: "workflow/rules/probe.smk"
include: "workflow/rules/quantize.smk"
include: "workflow/rules/tune.smk"
include: "workflow/rules/compile.smk"
include: "workflow/rules/verify.smk"
include: "workflow/rules/profile.smk"
include: "workflow/rules/latency.smk"
include: "workflow/rules/accuracy.smk"
include: "workflow/rules/summary.smk"
include: "workflow/rules/report.smk"
