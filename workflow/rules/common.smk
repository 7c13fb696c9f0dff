from functools import cache

from bitsweep.hardware import describe_hardware, physical_cores
from bitsweep.sweep import paths, snakemake_repairs
from bitsweep.sweep.cache_keys import code_key, kernel_code_key
from bitsweep.sweep.freeze import lock_results, remove_partial_files, sweep_for_workflow
from bitsweep.sweep.resources import cluster_resources
from bitsweep.toolchain import installed_tools
from bitsweep.watchdog import announce_the_sweep

SWEEP = sweep_for_workflow(config, workflow.is_main_process)
ROWS = SWEEP.rows()
ROW_RESULTS = sorted({file for row in ROWS for file in row.results()})
CONDA = "../../envs/conda.yaml"

ON_CLUSTER = workflow.resource_settings.nodes is not None
# Snakemake caps threads at --cores, so a job that asks for this many runs alone. On a cluster
# it asks for a whole node instead.
ALL_CORES = 1 if ON_CLUSTER else 1_000_000
CLUSTER_THREADS = 4
config["timeout"] = SWEEP.timeout
if workflow.is_main_process:
    snakemake_repairs.redo_outputs_without_a_record()
    snakemake_repairs.keep_quiet_about_an_unwritable_log()
    snakemake_repairs.look_for_each_script_once()
    snakemake_repairs.collect_garbage_less_often()


wildcard_constraints:
    model="[^/]+",
    target="[^/]+",
    precision="[^/]+",
    variant="[^/]+",
    tree="runs|baselines",
    split="calibration|evaluation|check",
    batch="[1-9][0-9]*",


def needs(kind, on_target=False, is_timed=False):
    return cluster_resources(SWEEP, kind, on_target, is_timed) if ON_CLUSTER else {}


def machine_share(wildcards):
    if ON_CLUSTER:
        return min(SWEEP.threads, CLUSTER_THREADS)
    # Thread pools that share a core spin against each other, however large --cores is.
    return -(-workflow.cores * SWEEP.threads // physical_cores())


@cache
def row_named(items):
    return SWEEP.row_at(dict(items))


def row_of(wildcards):
    return row_named(tuple(wildcards.items()))


def source_onnx(wildcards):
    return row_of(wildcards).source_onnx()


def artifact_file(wildcards):
    return row_of(wildcards).artifact_file()


def runtime_name(wildcards):
    return row_of(wildcards).runner


def pass_plan(wildcards):
    return SWEEP.plan(wildcards.variant).model_dump_json()


def target_settings(wildcards):
    return SWEEP.target(wildcards.target).model_dump()


def verification(wildcards):
    return row_of(wildcards).files(paths.VERIFY)


def tuned_choices(wildcards):
    return row_of(wildcards).files(paths.TUNE)


def precision_settings(wildcards):
    return SWEEP.precision(wildcards.precision).model_dump()


def finish_sweep():
    # Someone who asked for one result file gets that file, and the old report stays.
    if any(job.rule.name == "summary" for job in workflow.dag.jobs):
        from bitsweep.report.finish import finish

        waiting = workflow.dag.needrun_jobs()
        return finish(SWEEP, {str(file) for job in waiting for file in job.output})
    return True


onstart:
    lock_results()
    if not ON_CLUSTER:
        announce_the_sweep()
        remove_partial_files()
        snakemake_repairs.stop_limiting_the_job_rate(workflow.scheduler)


onsuccess:
    if not finish_sweep():
        raise SystemExit(1)


onerror:
    finish_sweep()
