rule preprocess:
    input:
        info=paths.MODEL_INFO,
    output:
        result=paths.PREPROCESS.output,
    log:
        paths.PREPROCESS.log,
    priority: 1
    conda:
        CONDA
    resources:
        **needs("light"),
    params:
        split=lambda wildcards: SWEEP.split(wildcards.model, wildcards.split).model_dump(),
        preprocessing=lambda wildcards: SWEEP.model(wildcards.model).preprocessing,
        task=stated_task,
        task_files=lambda wildcards: SWEEP.model(wildcards.model).task_files,
        code=code_key("tasks.preprocess"),
    script:
        "../scripts/preprocess.py"
