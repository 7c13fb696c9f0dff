rule tune:
    input:
        onnx=source_onnx,
        info=paths.MODEL_INFO,
        target=paths.PROBE.output,
    output:
        result=paths.TUNE.output,
        search_log=directory(paths.SEARCH_LOG),
    log:
        paths.TUNE.log,
    conda:
        CONDA
    threads: ALL_CORES
    resources:
        **needs("tune", on_target=True, is_timed=True),
    params:
        passes=pass_plan,
        budget=SWEEP.tuning.model_dump(),
        records=list(SWEEP.record_fingerprints),
        kernel_code=kernel_code_key(),
        code=code_key("tuning.tune"),
    script:
        "../scripts/tune.py"
