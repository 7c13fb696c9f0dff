from pathlib import Path

import pytest
import yaml

from bitsweep.compiler.settings import PassList
from bitsweep.support.errors import ConfigError
from bitsweep.support.user_code import code_state
from bitsweep.sweep.config.pass_lists import resolve_pass_list
from bitsweep.sweep.config.resolve import resolve_sweep
from bitsweep.sweep.submit import submit_command

BASE = PassList(passes=["select_kernels", "fuse_epilogues", "plan_memory"], opt_level=3)


def plan_of(text):
    return resolve_pass_list("l", {"base": BASE, "l": PassList(**yaml.safe_load(text))})


def test_a_derived_list_keeps_the_order_and_settings_of_its_base():
    plan = plan_of(
        "{base: base, remove: fuse_epilogues, add: [use_winograd, {name: select_kernels, args: "
        "{block: 8}}]}"
    )
    assert plan.passes == ("select_kernels", "use_winograd", "plan_memory")
    assert (plan.opt_level, plan.args.select_kernels.block) == (3, 8)


def test_other_passes_follow_the_entry_before_them_or_their_anchor():
    plan = plan_of(
        "passes: [relax.FoldConstant, fuse_operators, s_tir.UnifyThreadBinding, {_target_: a.b, "
        "before: legalize}]"
    )
    assert [(e.after, e.level) for e in plan.extras] == [
        ("start", "graph"),
        ("fuse_operators", "tir"),
        ("emit_kernels", "graph"),
    ]
    pair = "relax.FoldConstant", "relax.CanonicalizeBindings"
    assert plan_of(f"passes: [{pair[0]}, {pair[1]}]") != plan_of(f"passes: [{pair[1]}, {pair[0]}]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "passes: [fuse_epilogues, lower_integers]",
            "fuse_epilogues must come after lower_integers: it adds",
        ),
        ("passes: [plan_memory, plan_memory]", "runs only once"),
        (
            "passes: [select_kernels, tirx.UnrollLoop]",
            "works on TIR, and there is none after select_kernels",
        ),
        ("passes: [select_kernels, {_target_: a.b, level: kernel}]", "Put it first"),
        ("passes: [relax.FoldConstants]", "nearest is 'relax.FoldConstant'"),
        (
            "passes: [{name: select_kernels, args: {block: 12}}]",
            "select_kernels.block: .*8, 16 or 32",
        ),
        ("passes: [{name: plan_memory, args: {a: 1}}]", "takes no arguments"),
        ("passes: [{name: plan_memory, after: start}]", "has a fixed place"),
        ("{base: base, remove: [use_winograd]}", "remove: 'use_winograd' is unknown"),
        ("{base: base, disabled: [FuseOp]}", "nearest is 'FuseOps'"),
        ("base: l", "l is based on l"),
    ],
)
def test_an_impossible_list_is_refused_with_the_reason(text, message):
    with pytest.raises(ConfigError, match=message):
        plan_of(text)


def test_a_users_code_counts_with_what_it_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own").mkdir()
    files = {
        "own/__init__.py": "",
        "own/a.py": "from . import b\nimport numpy",
        "own/b.py": "import c",
        "c.py": "",
        "d.py": "",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    states = [code_state({"_target_": "own.a.f"})]
    for name in ("c.py", "d.py"):
        Path(name).write_text("changed = 1")
        states.append(code_state({"_target_": "own.a.f"}))
    assert states[0] != states[1] == states[2]


def test_limits_and_missing_extras_are_told_before_any_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"96 combinations .*max_combinations is 50"):
        resolve_sweep(["experiment=full", "max_combinations=50"])
    monkeypatch.setattr("bitsweep.sweep.config.resolve.installed_version", lambda _: None)
    for override, extra in (
        ("baselines=[openvino]", "openvino"),
        ("models=[gpt2]", "transformers"),
    ):
        with pytest.raises(ConfigError, match=rf"\.\[{extra}\]"):
            resolve_sweep([override])


@pytest.mark.parametrize(
    ("scheduler", "words"),
    [
        ("slurm", "--mem=3000 --time=90 --exclusive --partition=q --gres=gpu:1"),
        ("pbs", "select=1:ncpus=2:mem=3000mb:ngpus=1 walltime=1:30:00 place=exclhost q"),
        ("lsf", "-x 90 num=1 q"),
        ("sge", "h_rt=1:30:00,mem_free=3000M exclusive=true gpu=1 q"),
    ],
)
def test_each_scheduler_is_asked_for_the_jobs_resources(scheduler, words):
    resources = {"mem_mb": 3000, "runtime": 90, "slurm_partition": "q", "gres": "gpu:1"}
    alone = submit_command(scheduler, 2, {**resources, "slurm_extra": "--exclusive"})
    assert set(words.split()) <= set(alone) and not set(alone) <= set(
        submit_command(scheduler, 2, resources)
    )
