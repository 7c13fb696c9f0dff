rule compile:
    input:
        onnx=source_onnx,
        info=paths.MODEL_INFO,
        # The library describes its task and preprocessing as these inputs do.
        inputs=paths.CHECK.output,
        target=paths.PROBE.output,
        choices=tuned_choices,
    output:
        library=paths.COMPILE.output,
        result=paths.COMPILE_RESULT,
    log:
        paths.COMPILE.log,
    conda:
        CONDA
    resources:
        **needs("compile"),
    params:
        passes=pass_plan,
        dump_ir=SWEEP.dump_ir,
        code=code_key("compiler.emit.build"),
    script:
        "../scripts/compile.py"
