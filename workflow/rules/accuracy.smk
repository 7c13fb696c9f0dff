rule try_task:
    input:
        float_onnx=paths.EXPORT.output,
        inputs=paths.EVALUATION.output,
    output:
        result=paths.TRY_TASK.output,
    log:
        paths.TRY_TASK.log,
    conda:
        CONDA
    resources:
        **needs("run"),
    params:
        task_code=task_code,
        code=code_key("measure.task_trial"),
    script:
        "../scripts/try_task.py"


rule reference:
    input:
        float_onnx=paths.EXPORT.output,
        inputs=paths.EVALUATION.output,
    output:
        result=paths.REFERENCE.output,
        outputs=paths.REFERENCE_OUTPUTS,
        pixels=paths.REFERENCE_PIXELS,
    log:
        paths.REFERENCE.log,
    conda:
        CONDA
    threads: machine_share
    resources:
        **needs("run"),
        runtime_threads=step_threads,
    params:
        code=code_key("measure.reference"),
    script:
        "../scripts/reference.py"


rule accuracy:
    input:
        artifact=artifact_file,
        verified=verification,
        float_onnx=paths.EXPORT.output,
        inputs=paths.EVALUATION.output,
        reference=paths.REFERENCE.output,
        float_outputs=paths.REFERENCE_OUTPUTS,
        pixels=paths.REFERENCE_PIXELS,
        target=paths.PROBE.output,
    output:
        result=paths.ACCURACY.output,
    log:
        paths.ACCURACY.log,
    conda:
        CONDA
    threads: scoring_share
    resources:
        **needs("run", on_target=True),
        runtime_threads=step_threads,
    params:
        runtime=runtime_name,
        task_code=task_code,
        code=code_key("measure.accuracy"),
    script:
        "../scripts/accuracy.py"
