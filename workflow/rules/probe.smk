rule probe:
    output:
        result=paths.PROBE.output,
    log:
        paths.PROBE.log,
    conda:
        CONDA
    threads: ALL_CORES
    resources:
        **needs("light", on_target=True, is_timed=True),
    params:
        target=target_settings,
        hardware=describe_hardware().model_dump(),
        tools=lambda wildcards: installed_tools(SWEEP.target(wildcards.target)),
        code=code_key("measure.probe"),
    script:
        "../scripts/probe.py"
