rule latency:
    input:
        artifact=artifact_file,
        verified=verification,
        reference=lambda wildcards: row_of(wildcards).reference_file(),
        originals=lambda wildcards: row_of(wildcards).original_results(),
        inputs=paths.CHECK.output,
        target=paths.PROBE.output,
    output:
        result=paths.LATENCY.output,
    log:
        paths.LATENCY.log,
    conda:
        CONDA
    threads: ALL_CORES
    resources:
        **needs("run", on_target=True, is_timed=True),
    params:
        runtime=runtime_name,
        least=SWEEP.latency.model_dump(),
        code=code_key("measure.latency"),
    script:
        "../scripts/latency.py"
