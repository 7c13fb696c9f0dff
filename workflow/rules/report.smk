rule report:
    input:
        summary=paths.SUMMARY_JSON,
    output:
        result=report(paths.REPORT, caption="../report/page.rst", category="Results"),
        tables=paths.TABLES,
        figures=report(
            directory(paths.FIGURES),
            patterns=["{name}.svg"],
            caption="../report/figure.rst",
            category="Figures",
        ),
    log:
        paths.REPORT_LOG,
    localrule: True
    conda:
        CONDA
    params:
        code=code_key("report.page"),
    script:
        "../scripts/report.py"
