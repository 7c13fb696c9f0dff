rule verify:
    input:
        library=paths.DESCRIBE.output,
        float_onnx=paths.EXPORT.output,
        onnx=source_onnx,
        export_check=paths.CHECK_EXPORT.output,
        inputs=paths.CHECK.output,
        target=paths.PROBE.output,
    output:
        result=paths.VERIFY.output,
    log:
        paths.VERIFY.log,
    conda:
        CONDA
    threads: machine_share
    resources:
        **needs("run", on_target=True),
        runtime_threads=step_threads,
    params:
        code=code_key("measure.verify"),
    script:
        "../scripts/verify.py"
