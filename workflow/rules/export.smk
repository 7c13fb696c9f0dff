rule export:
    output:
        onnx=paths.EXPORT.output,
        info=paths.MODEL_INFO,
    log:
        paths.EXPORT.log,
    priority: 1
    conda:
        CONDA
    resources:
        **needs("export"),
    params:
        source=lambda wildcards: SWEEP.model(wildcards.model).export_settings(),
        # The graph is the same on any valid inputs. Snakemake reruns no job for the value of a
        # function that takes `input`, so other data only runs check_export again.
        check=lambda wildcards, input=None: SWEEP.split(wildcards.model, "check").model_dump(),
        preprocessing=lambda wildcards, input=None: SWEEP.model(wildcards.model).preprocessing,
        code=code_key("models.export", "tasks.preprocess"),
    script:
        "../scripts/export.py"


rule check_export:
    input:
        onnx=paths.EXPORT.output,
        info=paths.MODEL_INFO,
    output:
        result=paths.CHECK_EXPORT.output,
    log:
        paths.CHECK_EXPORT.log,
    priority: 1
    conda:
        CONDA
    resources:
        **needs("export"),
    params:
        source=lambda wildcards: SWEEP.model(wildcards.model).export_settings(),
        check=lambda wildcards: SWEEP.split(wildcards.model, "check").model_dump(),
        preprocessing=lambda wildcards: SWEEP.model(wildcards.model).preprocessing,
        code=code_key("models.export", "tasks.preprocess"),
    script:
        "../scripts/check_export.py"


rule export_torch:
    input:
        # The export comes first, so that two jobs never download the same weights.
        info=paths.MODEL_INFO,
    output:
        result=paths.EXPORT_TORCH.output,
    log:
        paths.EXPORT_TORCH.log,
    conda:
        CONDA
    resources:
        **needs("export"),
    params:
        source=lambda wildcards: SWEEP.model(wildcards.model).export_settings(),
        code=code_key("baselines.torch_file"),
    script:
        "../scripts/export_torch.py"
