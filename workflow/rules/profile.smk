rule profile:
    input:
        library=paths.DESCRIBE.output,
        compiled=paths.COMPILE_RESULT,
        verified=paths.VERIFY.output,
        inputs=paths.CHECK.output,
        target=paths.PROBE.output,
    output:
        result=paths.PROFILE.output,
    log:
        paths.PROFILE.log,
    conda:
        CONDA
    threads: ALL_CORES
    resources:
        **needs("run", on_target=True, is_timed=True),
    params:
        code=code_key("measure.profile"),
    script:
        "../scripts/profile_kernels.py"
