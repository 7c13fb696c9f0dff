rule compile:
    input:
        onnx=source_onnx,
        info=paths.MODEL_INFO,
        # Only its preprocessing and task are used, and the params cover those.
        inputs=ancient(paths.CHECK.output),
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
        preprocessing=described_preprocessing,
        task=described_task,
        preprocessing_code=code_key("data.preprocess"),
        dump_ir=SWEEP.dump_ir,
        code=code_key("compiler.emit.build"),
    script:
        "../scripts/compile.py"
