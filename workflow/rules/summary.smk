rule summary:
    input:
        ROW_RESULTS,
    output:
        csv=report(paths.SUMMARY, caption="../report/summary.rst", category="Results"),
        json=paths.SUMMARY_JSON,
        mark=touch(paths.SUMMARY_MARK),
    log:
        paths.SUMMARY_LOG,
    localrule: True
    conda:
        CONDA
    params:
        rows=[row.model_dump() for row in ROWS],
        settings=SWEEP.model_dump(include={"report", "label", "command"}),
        code=code_key("report.summary"),
    script:
        "../scripts/summary.py"
