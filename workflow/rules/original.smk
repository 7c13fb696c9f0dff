rule export_original:
    input:
        onnx=paths.EXPORT.output,
        inputs=paths.CHECK.output,
    output:
        onnx=paths.ORIGINAL.output,
        result=paths.ORIGINAL_RESULT,
    log:
        paths.ORIGINAL.log,
    conda:
        CONDA
    resources:
        **needs("export"),
    params:
        source=lambda wildcards: SWEEP.model(wildcards.model).source,
        code=code_key("measure.original"),
    script:
        "../scripts/export_original.py"
